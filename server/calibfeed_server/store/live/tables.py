"""All live tables of a cache folder or an object store."""

import asyncio
import contextlib
import logging
import uuid
import weakref
from pathlib import Path
from typing import Any

from cachetools import TTLCache

from calibfeed.contract.errors import CalibfeedError, InvalidRequest, NotFound
from calibfeed.contract.live import live_digest
from calibfeed_server.store import manifest as manifests
from calibfeed_server.store.live import history, parts
from calibfeed_server.store.live.history import History, Terms
from calibfeed_server.store.live.reports import joined_report
from calibfeed_server.store.live.rows import PartRows
from calibfeed_server.store.live.shelves import Shelf
from calibfeed_server.store.live.table import LiveTable
from calibfeed_server.store.live.wakeups import Wakeups
from calibfeed_server.store.local.cache import Cache
from calibfeed_server.store.local.tables import Entry, is_whole_id
from calibfeed_server.store.manifest import Manifest
from calibfeed_server.store.table import TABLE_FILE

log = logging.getLogger(__name__)

# Reading a table's history again takes a read for each part, so it is kept while it is used.
_KEPT_TABLES = 4096
_KEPT_SECONDS = 600.0


class LiveTables:
    def __init__(self, cache: Cache, shelf: Shelf, wakeups: Wakeups) -> None:
        self.rows = PartRows(cache)
        self.draining = False
        self._cache = cache
        cache.live = self
        self._shelf = shelf
        self._wakeups = wakeups
        self._known: weakref.WeakValueDictionary[str, LiveTable] = weakref.WeakValueDictionary()
        self._kept: TTLCache[str, LiveTable] = TTLCache(_KEPT_TABLES, _KEPT_SECONDS)
        self._folders: weakref.WeakKeyDictionary[LiveTable, Path] = weakref.WeakKeyDictionary()

    async def create(self, terms: Terms, files: dict[str, bytes]) -> str:
        """Makes an empty table without a name, and returns its id."""
        new = History(self._shelf, uuid.uuid4().hex)
        await self._cache.in_thread(new.begin, terms, files)
        return new.id

    async def find(self, id: str, *, fresh: bool = True) -> LiveTable | None:
        """The live table of this id, open or sealed. Unless `fresh`, it may be behind the shelf."""
        if (table := self._known.get(id)) is None:
            if not is_whole_id(id):
                return None
            stored = History(self._shelf, id)
            if (terms := await self._cache.in_thread(stored.terms)) is None:
                return None
            new = LiveTable(stored, terms, self._wakeups, self._cache.in_thread)
            table = self._known.setdefault(id, new)
        if fresh or table.refreshed_at < 0:
            try:
                await table.refresh()
            except NotFound:
                self._forget(id)
                return None
        self._kept[id] = table
        return table

    async def get(self, id: str, *, fresh: bool = True) -> LiveTable:
        if table := await self.find(id, fresh=fresh):
            return table
        raise history.removed(id)

    async def sealed_into(self, table_id: str) -> list[str]:
        """The ids of the live tables that have become this table. Equal rows give the same one."""
        seals = await self._cache.in_thread(history.seals, self._shelf)
        return [id for id, table in seals.items() if table == table_id]

    async def sealed_as(self, id: str) -> str | None:
        seals: dict[str, str] = await self._cache.in_thread(history.seals, self._shelf)
        return seals.get(id)

    async def is_open(self, id: str) -> bool:
        return await self._cache.in_thread(History(self._shelf, id).is_open)

    async def ids(self) -> list[str]:
        """The ids of the tables that are not sealed."""
        return await self._cache.in_thread(self._shelf.names, "open")

    async def open_tables(self) -> list[LiveTable]:
        """The tables that are not sealed. One that cannot be read is logged and passed over."""
        found = []
        for id in await self.ids():
            try:
                found.append(await self.find(id))
            except CalibfeedError as error:
                log.warning("Could not read the live table %s: %s", id, error)
        return [table for table in found if table and not table.sealed_as]

    async def entry(self, id: str) -> Entry | None:
        """Describes a table that is not sealed, as it is now."""
        table = await self.find(id)
        return await self._entry(table) if table and not table.sealed_as else None

    async def entries(self) -> list[Entry]:
        return [await self._entry(table) for table in await self.open_tables()]

    async def _entry(self, table: LiveTable) -> Entry:
        facts = await self.facts(table)
        file = {"digest": live_digest(table.id), "size": table.size}
        manifest = {
            "format_version": manifests.FORMAT_VERSION,
            "id": table.id,
            **facts,
            "recipe": as_own_source(facts["recipe"], table.id),
            "origin": {"kind": "live"},
            "files": {TABLE_FILE: file},
        }
        return Entry(manifest, table.written_at, pinned=True, permanent=True)

    async def facts(self, table: LiveTable) -> Manifest:
        """What a manifest says of the table, as it is now, apart from its id and files."""
        puts, terms = list(table.puts), table.terms
        facts = {name: terms[name] for name in ("created", "recipe", "identity", "versions")}
        engines = {name for put in puts for name in put.engine.split("+") if name}
        return facts | {
            "num_rows": table.rows_before[len(puts)],
            "model": terms["model"] | table.media_model,
            "engine": "+".join(sorted(engines)),
            "report": await asyncio.to_thread(joined_report, puts),
        }

    async def folder(self, table: LiveTable) -> Path:
        """A folder on this machine with the table's `files`. It lasts while the table is in use."""
        if table in self._folders:
            return self._folders[table]
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(self._cache.scratch.folder())
            try:
                await self._cache.in_thread(self._copy_files, table, folder)
            except CalibfeedError:
                await table.refresh()  # A seal or `rm` through another server takes the files too.
                if table.sealed_as:
                    raise InvalidRequest(
                        f"The live table {table.terms['name']!r} has just been sealed. Try again."
                    ) from None
                raise
            if self._folders.setdefault(table, folder) == folder:
                weakref.finalize(table, stack.pop_all().close)
        return self._folders[table]

    def _copy_files(self, table: LiveTable, folder: Path) -> None:
        for name, file in table.terms["files"].items():
            (folder / name).write_bytes(self._shelf.read(f"files/{table.id}/{name}") or b"")
            try:
                manifests.verify(folder, {"files": {name: file}})
            except manifests.Damaged:
                raise parts.damaged(f"files/{table.id}/{name}") from None

    async def sizes(self) -> dict[str, int]:
        """The bytes of each table that is not sealed, with its tokenizer's files."""
        return {
            table.id: table.size + sum(file["size"] for file in table.terms["files"].values())
            for table in await self.open_tables()
        }

    async def remove(self, id: str) -> list[str]:
        """Removes a live table, or those that became this ordinary one. Returns their ids."""
        sealed = await self.sealed_into(id)
        gone = [id] if await self.is_open(id) else sealed
        if not gone:  # An `rm` that was killed may have left its parts.
            await self._cache.in_thread(History(self._shelf, id).clear)
        for live_id in gone:
            await self._cache.in_thread(History(self._shelf, live_id).clear)
            if sealed:
                await self._cache.in_thread(self._shelf.remove, f"sealed/{live_id}-{id}")
            self._woken(live_id)
            self._forget(live_id)
            await self._wakeups.announce(live_id)
        return gone

    async def for_reader(self, reference: str, digest: str) -> LiveTable:
        """The table that a live digest names, with this server listening for its changes."""
        self._wakeups.listen(self._woken)
        table = await self.get(await self._cache.expand(reference), fresh=False)
        if digest != live_digest(table.id):
            raise NotFound(f"The live table {table.id} does not have the digest {digest:.64}.")
        return table

    def _woken(self, id: str | None) -> None:
        for table in self._known.values() if id is None else filter(None, [self._known.get(id)]):
            table.wake()

    def _forget(self, id: str) -> None:
        self._known.pop(id, None)
        self._kept.pop(id, None)

    async def tidy(self) -> None:
        """Frees the memory of tables and parts that have not been used for a while."""
        self._kept.expire()
        self.rows.expire()

    def drain(self) -> None:
        """Ends the waiting of all readers, who then ask another server or wait for this one."""
        self.draining = True
        self._woken(None)


def as_own_source(recipe: dict[str, Any], id: str) -> dict[str, Any]:
    """The recipe of a live or sealed table. The only source of its rows is the table itself."""
    return recipe | {"sources": [{"path": f"table://{id}"}]}
