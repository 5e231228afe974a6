"""The room on the cache's disk, which may run out long before --cache-size does."""

import errno
import shutil
from pathlib import Path

from calibfeed.contract.errors import Unavailable

_MOST_RESERVED = 64 * 1024**2


class DiskFull(Unavailable):
    """The cache's own disk is full, so evicting from the cache can help."""


def reserve(root: Path) -> int:
    """The bytes that are kept free, for the ledger, manifests and other small writes."""
    return min(_MOST_RESERVED, shutil.disk_usage(root).total // 16)


def shortfall(root: Path, wanted: int = 0) -> int:
    """How many bytes must go for `wanted` to fit beside the reserve."""
    return max(0, wanted + reserve(root) - shutil.disk_usage(root).free)


def is_full(error: Exception, root: Path) -> bool:
    """Whether this error comes from the cache's disk being full, and not from another disk."""
    no_space = isinstance(error, OSError) and error.errno == errno.ENOSPC
    return isinstance(error, DiskFull) or (no_space and shortfall(root) > 0)
