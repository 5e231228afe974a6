"""Writes that are on the disk when they return."""

import errno
import mmap
import os

from calibfeed_server.store import locks

# A write past the page cache must be aligned, in memory and in the file, to the disk's blocks.
BLOCK_BYTES = 4096
_PAST_THE_CACHE = getattr(os, "O_DIRECT", 0)  # macOS has none.
_SYNCED = os.O_WRONLY | os.O_SYNC


def write_durably(path: str, data: bytes | memoryview, flags: int, at: int = 0) -> None:
    """Writes into a file and syncs it, in fewer system calls than a file object makes."""
    with locks.opened(path, _SYNCED | flags) as file:
        _write_all(file, memoryview(data), at)


def _write_all(file: int, rest: memoryview, at: int) -> None:
    while rest:
        written = os.pwrite(file, rest, at)
        rest, at = rest[written:], at + written


class BlockWriter:
    """Writes up to `most` bytes at a time into one existing file, in whole blocks.

    It goes past the page cache where that works, since filling new pages of the cache is a large
    part of the wait for a synced write. The file stays open until `close`.
    """

    def __init__(self, path: str, most: int) -> None:
        self.path = path
        self._file: int | None = None
        self._memory = memoryview(mmap.mmap(-1, padded(most), mmap.MAP_PRIVATE))  # It is aligned.

    def write(self, head: bytes, rest: bytes, at: int) -> None:
        """Writes the two pieces, and zeros up to the end of a block."""
        used = len(head) + len(rest)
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


def padded(size: int) -> int:
    """The size, rounded up to whole blocks."""
    return size + -size % BLOCK_BYTES
