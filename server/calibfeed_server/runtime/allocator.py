"""Has glibc keep the memory of a few messages or images, and not return it to the kernel."""

import asyncio
import contextlib
import ctypes
import mmap
import os
import time

# From malloc.h.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3

# Above the size of a message, so that each reuses the pages of the one before.
_LARGEST_FROM_HEAP = 4 * 1024**2
_MOST_KEPT = 16 * 1024**2
_MOST_GROWTH = 48 * 1024**2
_TRIM_SECONDS = 60.0


def keep_freed_memory(largest: int = _LARGEST_FROM_HEAP, most: int = _MOST_KEPT) -> None:
    """Tunes malloc, unless the environment does. New pages cost up to 40% of a stream's CPU."""
    if {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES"} & os.environ.keys():
        return
    with contextlib.suppress(AttributeError):  # Other C libraries need not have it.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, largest)
        mallopt(_TRIM_THRESHOLD, most)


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
