"""Holds the cache to a size by removing what has expired, and what was used longest ago."""

import contextlib
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field

from calibfeed.contract.errors import NotFound
from calibfeed_server.runtime import logs, metrics
from calibfeed_server.store import locks
from calibfeed_server.store.local.checkpoints import Checkpoints, has_expired
from calibfeed_server.store.local.tables import Tables, folder_size
from calibfeed_server.store.local.uploads import Uploads


@dataclass
class Collected:
    dataset_ids: list[str] = field(default_factory=list)
    uploads: int = 0
    freed_bytes: int = 0
    used_bytes: int = 0

    def count(self, kind: str, name: str, size: int) -> None:
        self.used_bytes -= size
        self.freed_bytes += size
        self.uploads += kind.endswith("upload")
        if kind.endswith("table"):
            self.dataset_ids.append(name)
        metrics.EVICTIONS.labels(kind).inc()
        logs.event("evicted", kind=kind, id=name, bytes=size)


@dataclass(frozen=True, order=True)
class _Item:
    last_used: float
    kind: str
    name: str
    size: int
    expired: bool = False


@dataclass(frozen=True)
class Evictor:
    tables: Tables
    uploads: Uploads
    in_use: Callable[[str], bool]  # By this process; file locks tell of the others.
    is_named: Callable[[str], bool]

    def shrink(self, limit: int, *, at_least: int, thorough: bool) -> Collected:
        """Evicts down to `limit`, and `at_least` so many bytes.

        `thorough` also takes damaged tables and awaited uploads.
        """
        with self.uploads.removing() as remove_upload:
            items = sorted(self._items())
            spared = set() if thorough else self._awaited(items)
            result = Collected(used_bytes=sum(item.size for item in items))
            for item in items:
                for_room = result.used_bytes > limit or result.freed_bytes < at_least
                wanted = for_room or item.expired or (thorough and item.kind == "damaged")
                if wanted and item not in spared and self._remove(item, remove_upload):
                    result.count(item.kind, item.name, item.size)
        metrics.CACHE_BYTES.set(result.used_bytes)
        return result

    def _awaited(self, items: list[_Item]) -> set[_Item]:
        """The newest uploads whose builds are still to come, as many as the cache holds."""
        fitting, room = set(), self.uploads.settings.cache_size
        for item in reversed(items):
            if item.kind == "upload" and self.uploads.is_awaited(item.name):
                room -= item.size
                if room >= 0:
                    fitting.add(item)
        return fitting

    def _items(self) -> list[_Item]:
        items = []
        for id in self.tables.ids():
            with contextlib.suppress(FileNotFoundError):
                folder = self.tables.folder(id)
                items.append(_Item(folder.stat().st_mtime, "table", id, folder_size(folder)))
        for digest in self.uploads.digests():
            with contextlib.suppress(FileNotFoundError):
                stat = self.uploads.path(digest).stat()
                expired = self.uploads.has_expired(stat.st_mtime)
                items.append(_Item(stat.st_atime, "upload", digest, stat.st_size, expired))
        for folder in self.tables.damaged.glob("[0-9a-f]" * 32):
            with contextlib.suppress(FileNotFoundError):
                items.append(_Item(0.0, "damaged", folder.name, folder_size(folder)))
        for id, written, size in self._checkpoints.listed():
            items.append(_Item(written, "checkpoint", id, size, has_expired(written)))
        return items

    @property
    def _checkpoints(self) -> Checkpoints:
        return Checkpoints(self.tables.root.parent)

    def _remove(self, item: _Item, remove_upload: Callable[[str], bool]) -> bool:
        if item.kind == "upload":
            return remove_upload(item.name)
        if item.kind == "checkpoint":
            return self._checkpoints.remove_unused(item.name)
        if item.kind == "damaged":
            if self.tables.is_damaged_and_permanent(item.name):
                return False
            shutil.rmtree(self.tables.damaged / item.name, ignore_errors=True)
            return True
        with (
            contextlib.suppress(FileNotFoundError, NotFound),
            locks.unused(self.tables.folder(item.name), without_locks=True) as unused,
        ):
            reasons_to_keep = (self.in_use, self.tables.is_pinned, self.is_named)
            if unused and not any(applies(item.name) for applies in reasons_to_keep):
                self.tables.remove(item.name)
                return True
        return False
