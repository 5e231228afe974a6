"""The seal: ends a live table, and joins its parts into an ordinary table.

Each step may be repeated, so a seal that a killed server left half done is finished by the next.
"""

import contextlib
import time
from pathlib import Path
from typing import Any

from calibfeed.contract.errors import CalibfeedError, NotEnoughData
from calibfeed_server.builds.build import BuildTools
from calibfeed_server.builds.live.direct import direct_hashes
from calibfeed_server.builds.live.putting import turn
from calibfeed_server.runtime import logs
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.store.digests import json_digest
from calibfeed_server.store.live.part_rows import Part
from calibfeed_server.store.live.parts import Put
from calibfeed_server.store.live.table import LiveTable
from calibfeed_server.store.live.tables import LiveTables, as_own_source
from calibfeed_server.store.local.tables import ID_LENGTH, Entry
from calibfeed_server.store.record_hashes import hashes_writer
from calibfeed_server.store.scratch import closed_in_thread
from calibfeed_server.store.table import TABLE_FILE, TableWriter


def seal_lease(tools: BuildTools, live_id: str) -> contextlib.AbstractAsyncContextManager[None]:
    """The right to join a live table's parts, or to remove them."""
    return tools.leases.hold(f"seal-{live_id}", lambda: None)


class Sealer:
    def __init__(self, settings: Settings, tools: BuildTools, live: LiveTables) -> None:
        self._settings = settings
        self._tools, self._cache = tools, tools.cache
        self._live = live

    async def seal(self, table: LiveTable) -> Entry:
        def refuse_empty() -> None:
            if not table.num_rows:
                raise NotEnoughData(
                    f"The live table {table.terms['name']!r} has no rows, so it stays open. Put "
                    "some first, or remove it with `calibfeed rm`."
                )

        async with turn(self._settings, self._tools, table):
            await table.add(Put(None, time.time()), [], refuse_empty)
        async with seal_lease(self._tools, table.id):
            await table.refresh()
            id = table.sealed_as or await self._make_table(table)
            await self._cache.names.move_all(table.id, id)
            await self._cache.in_thread(table.history.clear)
            await table.refresh()
        await self._cache.make_room(keep=id)
        return await self._cache.describe(id)

    async def _make_table(self, table: LiveTable) -> str:
        """Publishes the joined table, records that on the shelf, and returns its id."""
        try:
            id = await self._publish(table)
        except CalibfeedError:
            # Replicas without a ledger share no lease, so another may have taken the parts.
            await table.refresh()
            if table.sealed_as:
                return table.sealed_as
            raise
        await self._cache.in_thread(table.history.record_seal, table.terms, table.puts, id)
        logs.event("sealed", dataset=id, live_id=table.id, rows=table.num_rows)
        return id

    async def _publish(self, table: LiveTable) -> str:
        facts, files = await self._live.facts(table), await self._live.folder(table)
        async with closed_in_thread(self._cache.scratch.folder()) as scratch:
            folder = scratch / "table"
            digest = await self._cache.in_thread(self._join, table, files, folder)
            identity = _identity(facts["identity"], digest)
            id = json_digest(identity)[:ID_LENGTH]
            own = {"id": id, "created": time.time(), "identity": identity}
            own |= {"recipe": as_own_source(facts["recipe"], id), "origin": {"kind": "sealed"}}
            await self._cache.publish(folder, facts | own, digest)
        return id

    def _join(self, table: LiveTable, files: Path, folder: Path) -> str:
        """Writes the table's files into a new folder, a part at a time. Returns its digest."""
        terms, path = table.terms, folder / TABLE_FILE
        folder.mkdir()
        for name in terms["copies"]:
            (folder / name).write_bytes((files / name).read_bytes())
        masked, packed = terms["recipe"]["loss_mask"] is not None, terms["is_processor"]
        with (
            TableWriter(path, self._settings, loss_mask=masked, packed=packed) as writer,
            hashes_writer(folder) as write_hashes,
        ):
            for number, put in enumerate(table.puts):
                if put.report["rows"]:
                    if (body := table.history.body(number, put)) is None:
                        raise table.history.damaged(number)
                    writer.extend(rows := Part(table, number, body).block())
                    stored = bytes(body[put.table_bytes :])
                    write_hashes(direct_hashes(table, put, rows) if put.bare_type else stored)
        return writer.digest


def _identity(live: dict[str, Any], digest: str) -> dict[str, Any]:
    """Only the rows and their tokenizer count: not the name, the keys, or where a put ended."""
    return live | {"sources": [{"data": {"sealed": digest}}], "options": {}}
