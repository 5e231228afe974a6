"""Writes that are on the disk when they return."""

import errno
import os

import numpy as np

from calibfeed_server.store import locks

# A write past the page cache must be aligned, in memory and in the file, to the disk's blocks.
BLOCK_BYTES = 4096
_PAST_THE_CACHE = getattr(os, "O_DIRECT", 0)  # macOS has none.


def write_durably(path: str, data: bytes | memoryview, flags: int, at: int = 0) -> None:
    """Writes into a file and syncs it, in fewer system calls than a file object makes."""
    with locks.opened(path, os.O_WRONLY | os.O_SYNC | flags) as file:
        rest = memoryview(data)
        while rest:
            written = os.pwrite(file, rest, at)
            rest, at = rest[written:], at + written


def write_blocks(path: str, blocks: memoryview, at: int) -> None:
    """Writes what `in_blocks` gave into an existing file, past the page cache where that works.

    Filling new pages of the cache is a large part of the wait for a synced write.
    """
    try:
        write_durably(path, blocks, _PAST_THE_CACHE, at)
    except OSError as error:
        if error.errno != errno.EINVAL:  # That is how a file system refuses the flag or the size.
            raise
        write_durably(path, blocks, 0, at)


def in_blocks(head: bytes, rest: bytes) -> memoryview:
    """The two pieces and then zeros, in whole blocks of aligned memory."""
    used = len(head) + len(rest)
    memory = np.empty(padded(used) + BLOCK_BYTES, np.uint8)
    start = -memory.__array_interface__["data"][0] % BLOCK_BYTES
    blocks = memory.data[start : start + padded(used)]
    blocks[: len(head)], blocks[len(head) : used] = head, rest
    blocks[used:] = bytes(len(blocks) - used)
    return blocks


def padded(size: int) -> int:
    """The size, rounded up to whole blocks."""
    return size + -size % BLOCK_BYTES
