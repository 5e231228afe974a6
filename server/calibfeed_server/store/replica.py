"""The cache of a server with `--store`: the local folder is a copy of what it has used."""

import asyncio
import contextlib
import math
import weakref
from collections.abc import AsyncIterator
from pathlib import Path

from calibfeed.errors import NotFound
from calibfeed_server import logs
from calibfeed_server.settings import Settings
from calibfeed_server.store.cache import Cache
from calibfeed_server.store.eviction import Collected
from calibfeed_server.store.manifest import Manifest
from calibfeed_server.store.object_store import Listed, ObjectStore
from calibfeed_server.store.readers import Opened
from calibfeed_server.store.replica_files import ReplicaMemo, ReplicaUploads
from calibfeed_server.store.tables import Entry, is_whole_id, not_found, resolve_prefix

# Unless `gc` is called, what was just stored stays: its build or its first readers are to come.
_SPARED_SECONDS = 600.0


class ReplicaCache(Cache):
    """A table that is here is served without a word to the store."""

    def __init__(self, settings: Settings) -> None:
        assert settings.store
        self._store = ObjectStore(settings.store)
        super().__init__(settings)
        self.memo = ReplicaMemo(self.memo.root, self.scratch, self._store)
        self.uploads = ReplicaUploads(self.uploads.root, self.scratch, settings, self._store)
        self._copying: weakref.WeakValueDictionary[str, asyncio.Lock] = (
            weakref.WeakValueDictionary()
        )

    @contextlib.asynccontextmanager
    async def reading(self, id: str, digest: str = "") -> AsyncIterator[Opened]:
        id = await self._resolve(id)
        async with contextlib.AsyncExitStack() as stack:
            async with self._copying.setdefault(id, asyncio.Lock()):
                try:
                    await stack.enter_async_context(self._readers.reading(id))
                except NotFound:
                    await stack.aclose()
                    await self._copy_here(id, stack)
            yield await stack.enter_async_context(super().reading(id, digest))

    async def _copy_here(self, id: str, stack: contextlib.AsyncExitStack) -> None:
        with self.scratch.folder() as scratch:
            await asyncio.to_thread(self._store.get, id, scratch / "table")
            await stack.enter_async_context(self._installed(scratch / "table", id))
        logs.event("copied_from_store", dataset=id)
        await self.collect()

    async def _share(self, sealed: Path, manifest: Manifest) -> None:
        await asyncio.to_thread(self._store.put, sealed, manifest)

    async def _resolve(self, prefix: str) -> str:
        if is_whole_id(prefix):
            return prefix
        stored = [id for id, listed in (await self._listing()).items() if listed.exists]
        return resolve_prefix(prefix, stored + self.tables.ids())

    async def _listing(self, id: str = "") -> dict[str, Listed]:
        return await asyncio.to_thread(self._store.listing, id)

    async def describe(self, prefix: str) -> Entry:
        id = await self._resolve(prefix)
        with contextlib.suppress(NotFound):
            return self.tables.entry(id)
        listed = (await self._listing(id)).get(id)
        if listed and (entry := await asyncio.to_thread(self._store.entry, listed)):
            return entry
        raise not_found(id)

    async def entries(self) -> list[Entry]:
        listing = await self._follow_store()
        found = {entry.id: entry for entry in await super().entries()}
        elsewhere = [listed for id, listed in listing.items() if listed.exists and id not in found]
        entries = await asyncio.gather(
            *(asyncio.to_thread(self._store.entry, listed) for listed in elsewhere)
        )
        return sorted([*found.values(), *filter(None, entries)], key=lambda e: -e.last_used)

    async def pin(self, prefix: str, pinned: bool) -> Entry:
        id = await self._resolve(prefix)
        listed = (await self._listing(id)).get(id)
        if not (listed and listed.exists):
            async with self.reading(id) as opened:
                await self._share(opened.folder, opened.manifest)
        await asyncio.to_thread(self._store.mark, id, "pinned", pinned)
        with contextlib.suppress(NotFound):
            await super().pin(id, pinned)
        return await self.describe(id)

    async def remove(self, prefix: str) -> str:
        id = (await self.describe(prefix)).id
        if listed := (await self._listing(id)).get(id):
            await asyncio.to_thread(self._store.remove, listed)
        await asyncio.to_thread(self._store.mark, id, "removed")
        with contextlib.suppress(NotFound):
            await super().remove(id)
        return id

    async def keep_house(self) -> None:
        await self.collect()
        await self._shrink_store(self._settings.store_size, _SPARED_SECONDS)

    async def gc(self, limit: int | None) -> Collected:
        """Reports on the store. The local folder is tidied too."""
        size = self._settings.store_size if limit is None else limit
        collected = await self._shrink_store(size, -math.inf)
        await super().gc(limit)
        return collected

    async def _shrink_store(self, limit: int, spare_seconds: float) -> Collected:
        await self._follow_store()
        return await asyncio.to_thread(self._store.shrink, limit, spare_seconds=spare_seconds)

    async def _follow_store(self) -> dict[str, Listed]:
        """Tell the store of uses here, and follow its pins and removals."""

        def work() -> dict[str, Listed]:
            entries, listing = self.tables.entries(), self._store.listing()
            for entry in entries:
                if listed := listing.get(entry.id):
                    with contextlib.suppress(NotFound):
                        self._follow(entry, listed)
            return listing

        return await asyncio.to_thread(work)

    def _follow(self, entry: Entry, listed: Listed) -> None:
        if listed.removed_at is not None:
            self.tables.remove(entry.id)
        elif listed.exists:
            if listed.pinned != entry.pinned:
                self.tables.pin(entry.id, listed.pinned)
            # The store's times are whole seconds.
            if entry.last_used > listed.last_used + 1:
                self._store.mark(entry.id, "used")
