"""How many cores and how much memory this process may use."""

import contextlib
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath


def available_cores(root: Path = Path("/")) -> int:
    """The cores of its affinity, or fewer if a control group has a quota, as a container may."""
    affinity = getattr(os, "sched_getaffinity", None)  # macOS has none.
    allowed = len(affinity(0)) if affinity else os.cpu_count() or 1
    quotas = _limits(root, "cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
    return min([allowed, *(math.ceil(quota / period) for quota, period in quotas)])


def memory_limit(root: Path = Path("/")) -> int | None:
    """The bytes that its control groups allow, or None if they set no limit."""
    return min(
        (size for (size,) in _limits(root, "memory", ("memory.limit_in_bytes",))), default=None
    )


def _limits(root: Path, controller: str, version_1_files: Sequence[str]) -> Iterator[list[int]]:
    """The numbers of each limit that a control group of this process has on a controller."""
    listing, mount = root / "proc/self/cgroup", root / "sys/fs/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        # Only version 1 names its controllers.
        names = version_1_files if controllers else (f"{controller}.max",)
        own = PurePosixPath(path.lstrip("/"))
        for group in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # No such group, or the word "max".
                text = " ".join((mount / controllers / group / name).read_text() for name in names)
                numbers = [int(word) for word in text.split()]
                if numbers and numbers[0] > 0:
                    yield numbers
