"""The folders in which unfinished builds keep their work, each named by its table's id."""

import contextlib
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from calibfeed_server.store import locks

EXPIRY_SECONDS = 3 * 86400.0


@dataclass(frozen=True)
class Checkpoints:
    """A build holds a shared lock on its folder, which keeps it from eviction."""

    cache_dir: Path

    def folder(self, id: str) -> Path:
        return self.cache_dir / "checkpoints" / id

    def listed(self) -> Iterator[tuple[str, float, int]]:
        """Each checkpoint's id, the time of its last write, and its bytes."""
        for folder in self.cache_dir.glob("checkpoints/" + "[0-9a-f]" * 32):
            with contextlib.suppress(FileNotFoundError):
                stats = [path.stat() for path in folder.iterdir()]
                written = max(stat.st_mtime for stat in (folder.stat(), *stats))
                yield folder.name, written, sum(stat.st_size for stat in stats)

    def remove(self, id: str) -> None:
        shutil.rmtree(self.folder(id), ignore_errors=True)

    def remove_unused(self, id: str) -> bool:
        with (
            contextlib.suppress(FileNotFoundError),
            locks.unused(self.folder(id), without_locks=True) as unused,
        ):
            if unused:
                self.remove(id)
                return True
        return False


def has_expired(written: float) -> bool:
    return time.time() - written > EXPIRY_SECONDS
