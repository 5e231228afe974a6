"""The cache of a server with `--store`: the local folder is a copy of what it has used."""

import asyncio
import contextlib
import math
import weakref
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from calibfeed.contract.errors import NotFound, Unavailable
from calibfeed_server.runtime import background, logs
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.store.local.cache import Cache
from calibfeed_server.store.local.eviction import Collected
from calibfeed_server.store.local.readers import Opened
from calibfeed_server.store.local.tables import Entry, Size, not_found
from calibfeed_server.store.manifest import Manifest, table_digest
from calibfeed_server.store.names import Names
from calibfeed_server.store.replicated.catalog_object import StoredCatalog
from calibfeed_server.store.replicated.object_store import Listed, ObjectStore
from calibfeed_server.store.replicated.replica_files import ReplicaMemo, ReplicaUploads
from calibfeed_server.store.scratch import closed_in_thread

T = TypeVar("T")

# Unless `gc` is called, what was just stored stays: its build or its first readers are to come.
_SPARED_SECONDS = 600.0
_STORE_THREADS = 32
# How long a cache hit waits for its table to be back in the store, which may be hanging.
_SHARING_SECONDS = 2.0


@dataclass
class _Copying:
    """The callers of one table. They take turns, so that it is copied once."""

    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    looks: int = 0
    last_miss: int = 0  # The number of the last look that found nothing in the store.


class ReplicaCache(Cache):
    """A cache that copies the tables it lacks from the store, and serves its own without it."""

    def __init__(self, settings: Settings) -> None:
        assert settings.store
        self.store = self._store = ObjectStore(settings.store)
        super().__init__(settings)
        self.memo = ReplicaMemo(self.memo.root, self.scratch, self._store)
        self.uploads = ReplicaUploads(self.uploads.root, self.scratch, settings, self._store)
        self._stored_catalog = StoredCatalog(self._store)
        self.names = Names(self._stored_catalog, self.in_thread)
        self._copying: weakref.WeakValueDictionary[str, _Copying] = weakref.WeakValueDictionary()
        self._sharing_again: dict[str, asyncio.Task[None]] = {}
        # Apart from the threads that open tables, which a store that hangs must not use up.
        self._threads = ThreadPoolExecutor(_STORE_THREADS, thread_name_prefix="store")

    async def in_thread(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)

    @contextlib.asynccontextmanager
    async def _opened(self, id: str) -> AsyncIterator[Opened]:
        copying = self._copying.setdefault(id, _Copying())
        earlier_looks = copying.looks
        async with contextlib.AsyncExitStack() as stack:
            async with copying.turn:
                try:
                    await stack.enter_async_context(self.readers.reading(id))
                except NotFound:
                    # A look that began after this caller came answers for it too. Otherwise the
                    # ranks of a job would ask the store for an unbuilt table one after another.
                    if copying.last_miss > earlier_looks:
                        raise
                    await self._copy_here(id, copying, stack)
            yield await stack.enter_async_context(self.readers.reading(id))

    async def _copy_here(
        self, id: str, copying: _Copying, stack: contextlib.AsyncExitStack
    ) -> None:
        copying.looks += 1
        await asyncio.to_thread(self.lay_out)
        async with closed_in_thread(self.scratch.folder()) as scratch:
            try:
                permanent = await self.in_thread(self._store.get, id, scratch / "table")
            except NotFound:
                copying.last_miss = copying.looks
                raise
            await stack.enter_async_context(self._installed(scratch / "table", id, permanent))
        logs.event("copied_from_store", dataset=id)
        await self.collect()

    async def find(self, id: str) -> Entry | None:
        """Also puts a table back that the store has evicted, since other replicas need it."""
        entry = await super().find(id)
        if entry and id not in self._sharing_again:
            task = self._sharing_again[id] = asyncio.create_task(self._share_again(id))
            task.add_done_callback(lambda _: self._sharing_again.pop(id))
            await asyncio.wait([task], timeout=_SHARING_SECONDS)
        return entry

    async def _share_again(self, id: str) -> None:
        with background.logging_failure(f"store {id} again"), contextlib.suppress(Unavailable):
            await self.ensure_shared(id)

    async def ensure_shared(self, id: str) -> None:
        if self.tables.folder(id).exists() and not await self.in_thread(self._store.has, id):
            async with self.readers.reading(id) as opened:
                await self._share(opened.folder, opened.manifest)

    def sizes(self) -> dict[str, Size]:
        stored = (each for each in self._store.listing().values() if each.exists)
        return super().sizes() | {each.id: Size(each.size, each.permanent) for each in stored}

    async def _share(self, sealed: Path, manifest: Manifest) -> None:
        await self.in_thread(self._store.put, sealed, manifest)

    async def _ids(self) -> list[str]:
        stored = [id for id, listed in (await self._listing()).items() if listed.exists]
        return stored + self.tables.ids()

    async def _listing(self, id: str = "") -> dict[str, Listed]:
        return await self.in_thread(self._store.listing, id)

    async def _entry(self, id: str) -> Entry:
        with contextlib.suppress(NotFound):
            return await super()._entry(id)
        listed = (await self._listing(id)).get(id)
        if listed and (entry := await self.in_thread(self._store.entry, listed)):
            return entry
        raise not_found(id)

    async def entries(self) -> list[Entry]:
        listing = await self.in_thread(self._follow_store)
        found = {entry.id: entry for entry in await super().entries()}
        elsewhere = [listed for id, listed in listing.items() if listed.exists and id not in found]
        entries = await asyncio.gather(
            *(self.in_thread(self._store.entry, listed) for listed in elsewhere)
        )
        return sorted([*found.values(), *filter(None, entries)], key=lambda e: -e.last_used)

    async def pin(self, reference: str, pinned: bool) -> Entry:
        id = (await self.describe(reference)).id
        if (listed := (await self._listing(id)).get(id)) and listed.permanent:
            pinned = True
        await self.in_thread(self._store.mark, id, "pinned", pinned)
        listed = (await self._listing(id)).get(id)
        if not (listed and listed.exists):
            async with self.reading(id) as opened:
                await self._share(opened.folder, opened.manifest)
        with contextlib.suppress(NotFound):
            await super().pin(id, pinned)
        return await self.describe(id)

    async def _remove(self, id: str) -> None:
        listed = (await self._listing(id)).get(id)
        if not (listed and listed.permanent):  # That one is removed however damaged it is.
            await self._entry(id)
        if listed:
            await self.in_thread(self._store.remove, listed)
        await self.in_thread(self._store.mark, id, "removed")
        with contextlib.suppress(NotFound):
            await super()._remove(id)

    async def tidy(self) -> None:
        await super().tidy()
        await self._shrink_store(self._settings.store_size, _SPARED_SECONDS)
        await self.in_thread(self._store.trim_notes)

    async def gc(self, limit: int | None) -> Collected:
        """Shrinks both the store and the local folder, and reports on the store."""
        size = self._settings.store_size if limit is None else limit
        collected = await self._shrink_store(size, -math.inf)
        await super().gc(limit)
        return collected

    async def _shrink_store(self, limit: int, spare_seconds: float) -> Collected:
        await self.in_thread(self._follow_store)
        if self._settings.upload_seconds:
            await self.in_thread(self._store.expire_uploads, self.uploads.has_expired)
        collected = await self.in_thread(
            self._store.shrink, limit, spare_seconds, lambda: self._stored_catalog.read().named
        )
        await self.names.forget_tags(collected.dataset_ids)
        return collected

    async def _evicted(self, ids: list[str]) -> None:
        """Keeps the tags, since only this replica's copies have gone."""

    def _follow_store(self) -> dict[str, Listed]:
        """Tell the store of uses here, and follow its pins and removals."""
        entries, listing = self.tables.entries(), self._store.listing()
        for entry in entries:
            if listed := listing.get(entry.id):
                with contextlib.suppress(NotFound):
                    self._follow(entry, listed)
        return listing

    def _was_replaced(self, entry: Entry, listed: Listed) -> bool:
        """Whether `rm` and an import have given the id other rows since this copy was made."""
        digest = table_digest(entry.manifest)
        if not listed.permanent or digest in listed.objects:
            return False
        stored = self._store.entry(listed)
        return stored is not None and table_digest(stored.manifest) != digest

    def _follow(self, entry: Entry, listed: Listed) -> None:
        if listed.removed_at is not None or self._was_replaced(entry, listed):
            self.tables.remove(entry.id)
        elif listed.exists:
            if listed.permanent and not entry.permanent:
                self.tables.make_permanent(entry.id)
            elif listed.pinned != entry.pinned and not entry.permanent:
                self.tables.pin(entry.id, listed.pinned)
            # The store's times are whole seconds. A long stream may yet move to another replica.
            if entry.last_used > listed.last_used + 1 or self.readers.in_use(entry.id):
                self._store.mark(entry.id, "used")
