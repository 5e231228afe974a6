"""Has glibc keep the memory of a few messages or images, and not return it to the kernel."""

import contextlib
import ctypes
import os

# From malloc.h.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3

# Above the size of a message, so that each reuses the pages of the one before.
_LARGEST_FROM_HEAP = 4 * 1024**2
_MOST_KEPT = 16 * 1024**2


def keep_freed_memory(largest: int = _LARGEST_FROM_HEAP, most: int = _MOST_KEPT) -> None:
    """Tunes malloc, unless the environment does. New pages cost up to 40% of a stream's CPU."""
    if {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES"} & os.environ.keys():
        return
    with contextlib.suppress(AttributeError):  # Other C libraries need not have it.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, largest)
        mallopt(_TRIM_THRESHOLD, most)


def give_back() -> None:
    """Returns free pages to the kernel. By itself glibc returns only those at the heap's end."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
