"""The memory of large tensors that the caller has let go of, used again for later batches.

New memory must be zeroed by the kernel, which for an image takes about as long as filling it.
"""

import collections
import math
import weakref
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

# malloc reuses smaller pieces by itself.
_LEAST_BYTES = 4 * 1024**2
_MOST_SPARES = 4
# A tensor that is kept holds on to its whole buffer.
_MOST_OVERSIZE = 1.25

Buffer = NDArray[np.uint8]


class Spares:
    """Belongs to one pass, and frees what it holds when that ends."""

    def __init__(self) -> None:
        # Any thread may append, at any time. Only the pass takes.
        self.buffers: collections.deque[Buffer] = collections.deque(maxlen=_MOST_SPARES)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """As `np.empty`."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < _LEAST_BYTES:
            return np.empty(shape, dtype)
        loan = _Loan(self._take(size), size, self)
        return np.asarray(loan).view(dtype).reshape(shape)

    def _take(self, size: int) -> Buffer:
        for _ in range(len(self.buffers)):
            buffer = self.buffers.popleft()
            if size <= len(buffer) <= size * _MOST_OVERSIZE:
                return buffer
            self.buffers.append(buffer)
        return np.empty(size, np.uint8)


class _Loan:
    """The base of an array. Every view and torch tensor of that array keeps it alive."""

    def __init__(self, buffer: Buffer, size: int, lender: Spares) -> None:
        self._buffer = buffer
        self._lender = weakref.ref(lender)
        self.__array_interface__ = buffer[:size].__array_interface__

    def __del__(self) -> None:
        if lender := self._lender():
            lender.buffers.append(self._buffer)
