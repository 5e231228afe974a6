"""The memory of large tensors that the caller has let go of, used again for later batches.

New memory must be zeroed by the kernel, which for an image takes about as long as filling it.
"""

import collections
import contextlib
import math
import weakref
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

# malloc reuses smaller pieces by itself, and does so faster than a loan is made.
LEAST_BYTES = 4 * 1024**2
_MOST_SPARES = 4
_MOST_BYTES = 128 * 1024**2
# A tensor that is kept holds on to its whole buffer.
_MOST_OVERSIZE = 1.25

Buffer = NDArray[np.uint8]


class Spares:
    """The dropped buffers of one pass, which are freed when the pass ends."""

    def __init__(self) -> None:
        # Buffers come back from any thread and from the garbage collector, so there is no lock.
        self.buffers: collections.deque[Buffer] = collections.deque(maxlen=_MOST_SPARES)
        # glibc keeps freed memory up to twice the largest piece that a process has freed so far.
        # Without this one, it would often return each batch to the kernel. No page of it is used.
        np.empty(2 * LEAST_BYTES, np.uint8)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Makes an array as `np.empty` does, in a spare buffer if one fits."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < LEAST_BYTES:
            return np.empty(shape, dtype)
        loan = _Loan(self._take(size), size, self)
        return np.asarray(loan).view(dtype).reshape(shape)

    def give_back(self, buffer: Buffer) -> None:
        """Keeps a buffer, and drops the oldest ones beyond the bound."""
        self.buffers.append(buffer)
        with contextlib.suppress(IndexError):
            while sum(map(len, self.buffers.copy())) > _MOST_BYTES:
                self.buffers.popleft()

    def _take(self, size: int) -> Buffer:
        with contextlib.suppress(IndexError):
            for _ in range(len(self.buffers)):
                buffer = self.buffers.popleft()
                if size <= len(buffer) <= size * _MOST_OVERSIZE:
                    return buffer
                self.give_back(buffer)
        return np.empty(size, np.uint8)


class _Loan:
    """The base of an array. Every view and torch tensor of that array keeps it alive."""

    def __init__(self, buffer: Buffer, size: int, lender: Spares) -> None:
        self._buffer = buffer
        self._lender = weakref.ref(lender)
        self.__array_interface__ = buffer[:size].__array_interface__

    def __del__(self) -> None:
        if lender := self._lender():
            lender.give_back(self._buffer)
