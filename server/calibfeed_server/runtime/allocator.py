"""Has glibc keep the freed memory of a few messages or images, and give back the rest."""

import asyncio
import contextlib
import ctypes
import mmap
import os
import time

# From malloc.h.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8

# Above the size of a message, so that each reuses the pages of the one before.
_LARGEST_FROM_HEAP = 4 * 1024**2
_MOST_KEPT = 16 * 1024**2
_MOST_GROWTH = 48 * 1024**2
_TRIM_SECONDS = 60.0


def keep_freed_memory(largest: int = _LARGEST_FROM_HEAP, most: int = _MOST_KEPT) -> None:
    """Tunes malloc, unless the environment does. New pages cost up to 40% of a stream's CPU."""
    if not {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"} & os.environ.keys():
        _tune(_MMAP_THRESHOLD, largest)
        _tune(_TRIM_THRESHOLD, most)


def share_one_heap() -> None:
    """Has all threads allocate from the main heap. Call it before the first thread starts.

    Otherwise each thread gets a heap of its own, an arena, and keeps freed memory at its end.
    `malloc_trim` does not shorten those heaps, so the process would grow with each busy thread.
    """
    if "MALLOC_ARENA_MAX" not in os.environ:
        _tune(_ARENA_MAX, 1)


def _tune(parameter: int, value: int) -> None:
    if "GLIBC_TUNABLES" not in os.environ:
        with contextlib.suppress(AttributeError):  # Other C libraries need not have it.
            ctypes.CDLL(None).mallopt(parameter, value)


class Trimmer:
    """Returns free pages to the kernel. By itself glibc returns only those at the heap's end.

    gRPC buffers the start of a call before any token is checked, so even refused calls leave such.
    """

    def __init__(self) -> None:
        self._after_last, self._due = 0, 0.0

    async def look(self) -> None:
        """Trims once a minute, and sooner if the process has grown."""
        if time.monotonic() < self._due and _private_bytes() < self._after_last + _MOST_GROWTH:
            return
        with contextlib.suppress(AttributeError):
            await asyncio.to_thread(ctypes.CDLL(None).malloc_trim, 0)
        self._after_last, self._due = _private_bytes(), time.monotonic() + _TRIM_SECONDS


def _private_bytes() -> int:
    """The process's resident memory without mapped files, or 0 where there is no /proc."""
    with contextlib.suppress(OSError), open("/proc/self/statm") as file:
        _, resident, shared, *_ = map(int, file.read().split())
        return (resident - shared) * mmap.PAGESIZE
    return 0
