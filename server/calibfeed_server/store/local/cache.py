"""The cache folder as a whole. Any number of servers may share one.

calibfeed.json   the folder's format version
names.json       the names and tags of the tables
live/            live tables
tables/ID/       manifest.json, the files that it lists, and `pinned` if it is pinned or permanent
uploads/DIGEST   callers' files and downloads
memo/            resolved revisions, tokenizer fingerprints and the tables of large requests
locks/ tmp/      builds under way
checkpoints/ID/  the work of unfinished builds
damaged/ID/      tables that failed their check
"""

import asyncio
import contextlib
import logging
import os
import stat
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

from calibfeed.contract.errors import InvalidRequest, NotFound
from calibfeed.contract.live import is_live_digest
from calibfeed.contract.names import check_reference, is_name
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.store import locks, origins
from calibfeed_server.store import manifest as manifests
from calibfeed_server.store.local import disk
from calibfeed_server.store.local.catalog_file import LocalCatalog
from calibfeed_server.store.local.eviction import Collected, Evictor
from calibfeed_server.store.local.live_link import LiveLink, StillOpen
from calibfeed_server.store.local.memo import Memo
from calibfeed_server.store.local.readers import Opened, Readers
from calibfeed_server.store.local.tables import Entry, Size, Tables, expand_prefix, is_whole_id
from calibfeed_server.store.local.uploads import Uploads
from calibfeed_server.store.manifest import Manifest
from calibfeed_server.store.names import Names
from calibfeed_server.store.scratch import Scratch, sync

log = logging.getLogger(__name__)

T = TypeVar("T")


class Cache:
    """The tables of a server. A `reference` to one is its name, its id, or the start of its id."""

    def __init__(self, settings: Settings) -> None:
        self.root = settings.cache_dir
        self.scratch = Scratch(self.root / "tmp")
        self.memo = Memo(self.root / "memo", self.scratch)
        self.uploads = Uploads(self.root / "uploads", self.scratch, settings)
        self.tables = Tables(self.root / "tables", self.root / "damaged", self.scratch)
        self._catalog = LocalCatalog(self.root, self.scratch)
        self.names = Names(self._catalog, self.in_thread)
        self.live: LiveLink | None = None  # A server sets it. A worker's cache needs none.
        self.locks = self.root / "locks"
        self._settings = settings
        self.readers = Readers(self.tables)
        self._used = 0  # As last counted, plus this server's uploads since.
        self.lay_out()

    def lay_out(self) -> None:
        """Makes the folders. Writers call it again, since people clear caches under servers."""
        marker = self.root / manifests.MARKER_FILE
        if marker.exists():
            manifests.check_marker(marker.read_bytes(), f"The cache folder {self.root}")
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name in ("tmp", "memo", "uploads", "tables", "damaged", "locks"):
            (self.root / name).mkdir(parents=True, exist_ok=True)
        if not marker.exists():
            with self.scratch.folder() as folder:
                draft = folder / manifests.MARKER_FILE
                draft.write_bytes(manifests.MARKER)
                sync(draft)
                draft.replace(marker)

    def make_private(self) -> None:
        """Closes the folder to other accounts, unless it is theirs or they may write to it."""
        found = self.root.stat()
        if found.st_uid == os.geteuid() and not found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            with contextlib.suppress(OSError):  # Some mounts have no modes.
                self.root.chmod(stat.S_IMODE(found.st_mode) & ~0o077)

    async def in_thread(self, work: Callable[..., T], *arguments: Any) -> T:
        """Runs a call of `uploads` or `memo` in a thread, as a replica's may wait for the store."""
        return await asyncio.to_thread(work, *arguments)

    async def expand(self, reference: str) -> str:
        """The whole id that a reference stands for. Its table may not exist."""
        if not is_name(check_reference(reference)):
            whole = is_whole_id(reference)
            return reference if whole else expand_prefix(reference, await self._all_ids())
        if id := await self.names.lookup(reference):
            return id
        raise NotFound(f"No table is named {reference!r}. `calibfeed ls` lists the names.")

    async def _all_ids(self) -> list[str]:
        return await self._ids() + (await self.live.ids() if self.live else [])

    async def _ids(self) -> list[str]:
        return self.tables.ids()

    @contextlib.asynccontextmanager
    async def reading(self, reference: str, digest: str = "") -> AsyncIterator[Opened]:
        """Opens a verified table, and keeps it from eviction. No `digest` accepts any."""
        id = await self.expand(reference)
        async with contextlib.AsyncExitStack() as stack:
            opened = await self._or_sealed(
                id, lambda id: stack.enter_async_context(self._opened(id))
            )
            if (
                digest
                and not is_live_digest(digest)
                and digest != (own := manifests.table_digest(opened.manifest))
            ):
                cause = "it was built again and differs. Prepare it again"
                if kind := origins.kind_of(opened.manifest):
                    cause = f"it was {kind} with other rows. Open it again by its name or id"
                raise NotFound(
                    f"The table {id} here has the digest {own}, not {digest:.64}: {cause}."
                )
            yield opened

    def _opened(self, id: str) -> contextlib.AbstractAsyncContextManager[Opened]:
        return self.readers.reading(id)

    async def _or_sealed(self, id: str, use: Callable[[str], Awaitable[T]]) -> T:
        """Uses the table of this id, or the one that a live table of this id has become."""
        try:
            async with self._explaining_absence(id):
                return await use(id)
        except NotFound:
            is_open = self.live and await self.live.is_open(id)  # First, since a seal ends this.
            if self.live and (sealed := await self.live.sealed_as(id)):
                return await self._or_sealed(sealed, use)
            if is_open:
                raise StillOpen(id) from None
            raise

    @contextlib.asynccontextmanager
    async def _explaining_absence(self, id: str) -> AsyncIterator[None]:
        """Rewords the NotFound of a table that cannot be built again."""
        try:
            yield
        except NotFound:
            note = await self.in_thread(self.memo.get_shared, origins.note_key(id))
            if note and note.value:
                raise origins.lost(id, note.value) from None
            raise

    async def find(self, id: str) -> Entry | None:
        """Describes a table if it is there and intact. This counts as a use."""
        try:
            async with self._opened(await self.expand(id)) as opened:
                return self.tables.entry(opened.manifest["id"], opened.manifest)
        except NotFound:
            return None

    async def describe(self, reference: str) -> Entry:
        id = await self.expand(reference)
        try:
            return await self._or_sealed(id, self._entry)
        except StillOpen:
            assert self.live
            return await self.live.entry(id) or await self._or_sealed(id, self._entry)

    async def _entry(self, id: str) -> Entry:
        return await asyncio.to_thread(self.tables.entry, id)

    async def entries(self) -> list[Entry]:
        return await asyncio.to_thread(self.tables.entries)

    def sizes(self) -> dict[str, Size]:
        """The size of every table. It blocks."""
        return self.tables.sizes()

    async def publish(
        self, folder: Path, facts: dict[str, Any], digest: str | None = None
    ) -> Entry:
        """Turns a scratch folder with a finished table into the table `facts["id"]`.

        With an `origin` among the facts the table is permanent, also if it was there before. If it
        was there with other rows, that is an error. `digest` is as in `manifest.seal`.
        """
        manifest = await asyncio.to_thread(manifests.seal, folder, facts, digest)
        id, size, kind = manifest["id"], manifests.size(manifest), origins.kind_of(manifest)
        self._settings.enforce("cache_size", size, f"The table, at {size:,} bytes,")
        if kind and (earlier := await self.find(id)):  # This also sets a damaged one aside.
            origins.refuse_other_rows(earlier.manifest, manifest)
        await self._share(folder, manifest)
        async with self._installed(folder, id, permanent=bool(kind)) as opened:
            if kind:
                origins.refuse_other_rows(opened.manifest, manifest)
                await asyncio.to_thread(self.tables.make_permanent, id)
            if kind or self.memo.get(origins.note_key(id)):
                await self.in_thread(self.memo.put_shared, origins.note_key(id), kind, 0)
            return self.tables.entry(id, opened.manifest)

    async def _share(self, sealed: Path, manifest: Manifest) -> None:
        """Lets other servers have a new table. Those that share the folder need nothing."""

    async def ensure_shared(self, id: str) -> None:
        """Sees to it that other servers can still have a table that this one has."""

    @contextlib.asynccontextmanager
    async def _installed(self, sealed: Path, id: str, permanent: bool) -> AsyncIterator[Opened]:
        # The lock moves with the folder, so the table is in use from the moment it appears.
        with locks.shared(sealed):
            if await asyncio.to_thread(self.tables.publish, sealed, id, permanent):
                self.readers.trust(id)
            async with self.readers.reading(id) as opened:
                yield opened

    async def pin(self, reference: str, pinned: bool) -> Entry:
        id = await self.expand(reference)
        async with self._explaining_absence(id):
            await asyncio.to_thread(self.tables.pin, id, pinned)
        return await self.describe(id)

    async def remove(self, reference: str) -> str:
        """Removes a table, but not its names. Returns its id."""
        id = await self.expand(reference)
        async with self._explaining_absence(id):
            await self._remove(id)
        return id

    async def _remove(self, id: str) -> None:
        await asyncio.to_thread(self.tables.remove, id)
        await self.readers.forget_removed()

    async def count_upload(self, size: int) -> None:
        """Evict after an upload, if it may have passed the limit. Counting takes a while."""
        self._used += size
        if self._used > self._settings.cache_size:
            await self.collect()

    async def free_disk(self, wanted: int) -> None:
        """Evicts until the disk has room for `wanted` bytes, if evicting can make that room."""
        short = disk.shortfall(self.root, wanted)
        if 0 < short <= self._used + disk.reserve(self.root):
            await self.collect(at_least=short)

    async def with_room(self, work: Callable[[], Awaitable[T]]) -> T:
        """Runs `work`. Each time that it fills the disk, evicts more and runs it again."""
        factor = 1
        while True:
            try:
                return await work()
            except Exception as error:
                if not disk.is_full(error, self.root):
                    raise
                factor *= 4
                if not (await self.collect(at_least=factor * disk.reserve(self.root))).freed_bytes:
                    raise

    async def make_room(self, keep: str) -> None:
        """Evict after a build, but not the table that its callers are about to read."""
        with contextlib.suppress(NotFound):
            async with self.readers.reading(keep):
                await self.collect()

    async def tidy(self) -> None:
        """Evicts, and drops old notes. The server calls this once a minute."""
        await self.collect()
        await asyncio.to_thread(self.memo.trim)

    async def gc(self, limit: int | None) -> Collected:
        return await self.collect(limit, thorough=True)

    async def collect(
        self, limit: int | None = None, *, at_least: int = 0, thorough: bool = False
    ) -> Collected:
        """Removes the leftovers of dead processes, then evicts down to `limit`.

        It frees `at_least` so many bytes, and more if the disk has less than its reserve.
        """

        def work() -> Collected:
            self.lay_out()
            self.scratch.sweep()
            for path in self.locks.glob("*.lease"):
                with locks.attempt(path):
                    pass  # A free lock file is removed on release.
            size = self._settings.cache_size if limit is None else limit
            evictor = Evictor(self.tables, self.uploads, self.readers.in_use, self._is_named)
            needed = max(at_least, disk.shortfall(self.root))
            return evictor.shrink(size, at_least=needed, thorough=thorough)

        collected = await asyncio.to_thread(work)
        self._used = collected.used_bytes
        await self.readers.forget_removed()
        await self._evicted(collected.dataset_ids)
        return collected

    def _is_named(self, id: str) -> bool:
        """Whether a name keeps a table in this folder."""
        try:
            return id in self._catalog.read().named
        except InvalidRequest as error:
            log.warning("The table %s is not evicted, as it may have a name. %s", id, error)
            return True

    async def _evicted(self, ids: list[str]) -> None:
        await self.names.forget_tags(ids)
