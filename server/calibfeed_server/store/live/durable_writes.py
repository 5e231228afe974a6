"""Writes that are on the disk when they return."""

import contextlib
import errno
import mmap
import os

import numpy as np

from calibfeed_server.store import locks

# A write past the page cache must be aligned, in memory and in the file, to the disk's blocks.
BLOCK_BYTES = 4096
_PAST_THE_CACHE = getattr(os, "O_DIRECT", 0)  # macOS has none.
_SYNCED = os.O_WRONLY | os.O_SYNC
_HUGE_PAGE_BYTES = 2 * 1024**2
# Up to this size, a write gains less from a huge page than it takes the kernel to clear one.
_SMALL_WRITE_BYTES = 64 * 1024


def write_durably(path: str, data: bytes | memoryview, flags: int, at: int = 0) -> None:
    """Writes into a file and syncs it, in fewer system calls than a file object makes."""
    with locks.opened(path, _SYNCED | flags) as file:
        _write_all(file, memoryview(data), at)


def _write_all(file: int, rest: memoryview, at: int) -> None:
    while rest:
        written = os.pwrite(file, rest, at)
        rest, at = rest[written:], at + written


class BlockWriter:
    """Writes into one existing file, in whole blocks.

    It goes past the page cache where that works, since filling new pages of the cache is a large
    part of the wait for a synced write. The file stays open until `close`.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._file: int | None = None
        self._memory = memoryview(b"")

    def write(self, head: bytes, rest: bytes, at: int) -> None:
        """Writes the two pieces, and zeros up to the end of a block."""
        used = len(head) + len(rest)
        if len(self._memory) < used:
            self._memory = memory_for_write(used)
        blocks = self._memory[: padded(used)]
        blocks[: len(head)], blocks[len(head) : used] = head, rest
        blocks[used:] = bytes(len(blocks) - used)
        try:
            if self._file is None:
                self._file = os.open(self.path, _SYNCED | _PAST_THE_CACHE)
            _write_all(self._file, blocks, at)
        except OSError as error:
            if error.errno != errno.EINVAL:  # That is how a file system refuses the flag or size.
                raise
            self.close()
            self._file = os.open(self.path, _SYNCED)
            _write_all(self._file, blocks, at)

    def close(self) -> None:
        """Closes the file, which a further write would open again."""
        file, self._file = self._file, None
        if file is not None:
            os.close(file)

    __del__ = close


def memory_for_write(size: int) -> memoryview:
    """At least so many bytes in whole, aligned blocks. For a large write they are huge pages.

    The disk is handed a huge page as one piece, and ordinary pages each as a piece of its own.
    """
    if size <= _SMALL_WRITE_BYTES:
        return memoryview(mmap.mmap(-1, _SMALL_WRITE_BYTES, mmap.MAP_PRIVATE))
    size = padded(size, _HUGE_PAGE_BYTES)
    # Older kernels start a mapping at any page, so this one has room to find a huge page's start.
    mapping = mmap.mmap(-1, size + _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # Not every system has huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    start = -np.frombuffer(mapping, np.uint8).ctypes.data % _HUGE_PAGE_BYTES
    return memoryview(mapping)[start : start + size]


def padded(size: int, unit: int = BLOCK_BYTES) -> int:
    """The size, rounded up to whole units."""
    return size + -size % unit
