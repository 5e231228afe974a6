"""One put, from its records to a durable part of a live table."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

from cachetools import TTLCache

from calibfeed.contract.errors import InvalidRequest, LimitExceeded
from calibfeed.contract.options import option_names
from calibfeed.contract.recipe import Recipe
from calibfeed_server.builds import exclusions
from calibfeed_server.builds.build import BuildTools
from calibfeed_server.builds.identity import ResolvedTokenizer, check_trust
from calibfeed_server.builds.live.direct import direct_part, is_kept_whole, position_of
from calibfeed_server.builds.live.examinations import Examinations
from calibfeed_server.builds.live.tasks import PutTask, Records
from calibfeed_server.runtime import metrics
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.store.live.parts import Body, Put, checksum_of
from calibfeed_server.store.live.table import LiveTable
from calibfeed_server.store.live.tables import LiveTables
from calibfeed_server.store.naming import Naming
from calibfeed_server.store.scratch import closed_in_thread
from calibfeed_server.store.table import TABLE_FILE

# Counting all other tables takes too long to do for each put.
_COUNT_SECONDS = 10.0
_COUNTED_TABLES = 4096


class _Duplicates(Exception):
    """With `dedupe`: the table has some of a put's samples, which the worker did not know."""

    def __init__(self, digests: set[str]) -> None:
        self.digests = frozenset(map(bytes.fromhex, digests))


class Putter:
    def __init__(self, settings: Settings, tools: BuildTools, live: LiveTables) -> None:
        self._settings = settings
        self._tools, self._cache = tools, tools.cache
        self._live = live
        self._naming = Naming(settings, tools.cache)
        self._examinations = Examinations()
        # By live table, the bytes of all other tables that cannot be evicted.
        self._others: TTLCache[str, int] = TTLCache(_COUNTED_TABLES, _COUNT_SECONDS)

    async def put(self, table: LiveTable, records: Records, caller: str) -> bool:
        """Returns once the table has a put of this key. False if it had one before."""
        if records.key in table.numbers:
            return False
        table.refuse_if_ended()
        seen: frozenset[bytes] = frozenset()
        while True:
            try:
                return await self._make_and_add(table, records, seen, caller)
            except _Duplicates as found:
                seen |= found.digests
            except (InvalidRequest, LimitExceeded):
                # Another server may have taken the first try of this put, and then the seal.
                self._others.pop(table.id, None)
                await table.refresh()
                if records.key in table.numbers:
                    return False
                table.refuse_if_ended()
                raise

    async def _make_and_add(
        self, table: LiveTable, records: Records, seen: frozenset[bytes], caller: str
    ) -> bool:
        """Makes the put's part, with a worker only if it needs one, and adds it to the table."""
        key, bare = records.key, records.bare
        commit = functools.partial(self._commit, table, records.note)
        if not (bare and is_kept_whole(table, bare)):
            return await commit(*await self._shape(table, records, seen, caller))
        if not self._examinations.is_needed(table, key):
            return await commit(*direct_part(table, key, bare))
        with self._examinations.under_way(table, key, bare):
            return await commit(*await self._shape(table, records, seen, caller))

    async def _shape(
        self, table: LiveTable, records: Records, seen: frozenset[bytes], caller: str
    ) -> tuple[Put, Body]:
        """Has a worker make the put's rows."""
        held = table.terms["recipe"]
        options = {name: held[name] for name in option_names(Recipe) if name in held}
        recipe = Recipe(records.source, tokenizer=held["tokenizer"]["path"], **options)
        tokenizer = await self._tokenizer(table, recipe.trust_remote_code)
        async with (
            exclusions.excluded_tables(self._cache, recipe.exclude) as excluded,
            closed_in_thread(self._cache.scratch.folder()) as folder,
        ):
            task = PutTask(
                tokenizer,
                folder,
                recipe,
                position_of(table, records.key),
                records,
                seen,
                [each.folder for each in excluded],
            )
            made = await self._tools.run(task, caller)
            if made["fingerprint"] != table.terms["identity"]["tokenizer"]:
                raise InvalidRequest(
                    "This server loads the table's tokenizer otherwise than the one that opened "
                    "it, as after an upgrade of transformers. Seal the table, and open another."
                )
            size = (folder / TABLE_FILE).stat().st_size
            self._settings.enforce("max_put_bytes", size, f"The put, as {size:,} bytes of rows,")
            return await asyncio.to_thread(_as_part, table, records.key, made, task)

    async def _tokenizer(self, table: LiveTable, trust: bool) -> ResolvedTokenizer:
        held = table.terms["tokenizer"]
        # The server that opened the table may have trusted what this one does not.
        check_trust(trust, held["label"] if held["commit"] else None, self._settings)
        if held["commit"]:
            return ResolvedTokenizer(held["label"], trust, commit=held["commit"])
        folder = await self._live.folder(table)
        files = tuple((name, folder / digest, digest) for name, digest in held["files"])
        return ResolvedTokenizer(held["label"], trust, files=files)

    async def _commit(self, table: LiveTable, note: str, put: Put, body: Body) -> bool:
        if note:
            put = replace(put, report=put.report | {"note": note})
        if (others := self._others.get(table.id)) is None:
            others = self._others[table.id] = await self._naming.kept_bytes(but=table.id)

        def check() -> None:
            if digests := table.digests.intersection(put.digests):
                raise _Duplicates(digests)
            _check_media(table, put)
            size = table.size + put.joined_size
            what = f"With this put the live table would have {size:,} bytes, which"
            self._settings.enforce("max_table_bytes", size, what)
            copies = sum(table.terms["files"][name]["size"] for name in table.terms["copies"])
            self._settings.enforce("cache_size", size + copies, what)  # As the seal will.
            self._naming.check_kept(others + size)

        def keep(number: int, joined: memoryview) -> None:
            if put.report["rows"]:
                self._live.rows.keep(table, number, joined)

        async with turn(self._settings, self._tools, table):
            added = await table.add(put, body, check, keep)
        metrics.PUT_ROWS.inc(added * put.report["rows"])
        return added


def turn(
    settings: Settings, tools: BuildTools, table: LiveTable
) -> contextlib.AbstractAsyncContextManager[None]:
    """Has replicas add parts one at a time. A race for a name in a bucket is safe, but slow."""
    return _leased(tools, table) if settings.store else contextlib.nullcontext()


@contextlib.asynccontextmanager
async def _leased(tools: BuildTools, table: LiveTable) -> AsyncIterator[None]:
    async with table.line, tools.leases.hold(f"live-{table.id}", lambda: None):
        await table.refresh()
        yield


def _as_part(table: LiveTable, key: str, made: dict[str, Any], task: PutTask) -> tuple[Put, Body]:
    body = (task.folder / TABLE_FILE).read_bytes()
    model = table.terms["model"]
    put = Put(
        key,
        time.time(),
        made["report"],
        {} if "tensors" not in made["model"] else _added(made["model"], model),
        made["engine"],
        made["digests"],
        table_bytes=len(body) - made["hash_bytes"],
        hash_bytes=made["hash_bytes"],
        checksum=checksum_of(body),
    )
    return put, [body]


def _added(model: dict[str, Any], plain: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in model.items() if plain.get(name) != value}


def _check_media(table: LiveTable, put: Put) -> None:
    """The first rows decide how readers batch. Later ones may be text where those had images."""
    if not (table.num_rows and put.report["rows"]) or put.model == table.media_model:
        return
    if put.model or table.media_model["tokens_name"] != "input_ids":
        first, own = (
            ", ".join(m.get("tensors", ["text alone"])) for m in (table.media_model, put.model)
        )
        raise InvalidRequest(
            f"The table's first put had {first}, and readers batch all rows that way. This one has "
            f"{own}. Make the first put one with every kind of media that the table is to hold."
        )
