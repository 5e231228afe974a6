"""The rows of a live table: from its parts, or after the seal from the table that they became."""

import asyncio
import bisect
import contextlib
import functools
import itertools
from collections.abc import AsyncIterator, Collection

import numpy as np
from cachetools import TTLCache
from numpy.typing import NDArray

from calibfeed_server.runtime.settings import MIB
from calibfeed_server.store.live.part_rows import Part, joined_column
from calibfeed_server.store.live.table import LiveTable
from calibfeed_server.store.local.cache import Cache
from calibfeed_server.store.table import Rows, list_columns

Indexes = NDArray[np.int64]

# Readers mostly want the newest parts, and all ranks the same ones.
_KEPT_BYTES = 32 * MIB
_KEPT_SECONDS = 60.0


class PartRows:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._kept: TTLCache[tuple[str, int], Part] = TTLCache(
            _KEPT_BYTES, _KEPT_SECONDS, getsizeof=lambda part: min(part.size, _KEPT_BYTES)
        )
        self._loading: dict[tuple[str, int], asyncio.Future[memoryview | None]] = {}

    @contextlib.asynccontextmanager
    async def taking(
        self, table: LiveTable, rows: Indexes, names: Collection[str] | None = None
    ) -> AsyncIterator[tuple[Rows, Indexes]]:
        """Something that holds these rows of the table, and their places in it.

        With `names`, it need have only those columns.
        """
        if not table.sealed_as and (chosen := await self._by_part(table, rows.tolist())):
            has_tensors, masked = bool(table.media_model), table.terms["recipe"]["loss_mask"]
            held = list_columns(loss_mask=masked is not None, packed=has_tensors)
            wanted = [name for name in held if names is None or name in names]
            columns = {name: joined_column(name, chosen) for name in wanted}
            source = np.zeros(len(rows), np.int32)  # A put has one source.
            yield Rows(columns, source, has_tensors=has_tensors), np.arange(len(rows))
            return
        assert table.sealed_as
        async with self._cache.reading(table.sealed_as) as opened:
            yield opened.table, rows

    async def id_rows(self, table: LiveTable, rows: Indexes) -> list[memoryview] | None:
        """The ids of each of these rows, as readers get them. None once the table is sealed."""
        if table.sealed_as or not (chosen := await self._by_part(table, rows.tolist())):
            return None
        return [view for part, places in chosen for view in part.views("input_ids", places)]

    async def _by_part(
        self, table: LiveTable, rows: list[int]
    ) -> list[tuple[Part, list[int]]] | None:
        """The parts of these rows, each with their places in it. None if a seal took the parts."""
        before, chosen = table.rows_before, []
        for after, run in itertools.groupby(rows, functools.partial(bisect.bisect, before)):
            number, first = after - 1, before[after - 1]
            part = self._kept.get((table.id, number)) or await self._load(table, number)
            if part is None:
                return None
            chosen.append((part, [row - first for row in run]))
        return chosen

    async def _load(self, table: LiveTable, number: int) -> Part | None:
        key = table.id, number
        if key not in self._loading:
            self._loading[key] = asyncio.ensure_future(
                self._cache.in_thread(table.history.body, number, table.puts[number])
            )
            self._loading[key].add_done_callback(lambda _: self._loading.pop(key))
        if (body := await asyncio.shield(self._loading[key])) is None:
            await table.refresh()
            if table.sealed_as:
                return None
            raise table.history.damaged(number)
        return self._kept.get(key) or self.keep(table, number, body)

    def keep(self, table: LiveTable, number: int, body: memoryview) -> Part:
        """Holds a part in memory for the readers that are about to ask for it."""
        part = self._kept[table.id, number] = Part(table, number, body)
        return part

    def expire(self) -> None:
        self._kept.expire()
