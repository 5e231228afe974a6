"""The rows of a live table: from its parts, or after the seal from the table that they became."""

import asyncio
import bisect
import contextlib
import itertools
from collections.abc import AsyncIterator, Collection
from typing import Any

import numpy as np
import pyarrow as pa
from cachetools import TTLCache
from numpy.typing import NDArray

from calibfeed_server.runtime.settings import MIB
from calibfeed_server.store.live import parts
from calibfeed_server.store.live.table import LiveTable
from calibfeed_server.store.local.cache import Cache
from calibfeed_server.store.row_blocks import Lists, RowBlock
from calibfeed_server.store.table import Ragged, Rows

Indexes = NDArray[np.int64]

# Readers mostly want the newest parts, and all ranks the same ones.
_KEPT_BYTES = 32 * MIB
_KEPT_SECONDS = 60.0


class PartRows:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._kept: TTLCache[tuple[str, int], tuple[RowBlock, int]] = TTLCache(
            _KEPT_BYTES, _KEPT_SECONDS, getsizeof=lambda kept: min(kept[1], _KEPT_BYTES)
        )
        self._loading: dict[tuple[str, int], asyncio.Future[memoryview | None]] = {}

    @contextlib.asynccontextmanager
    async def taking(
        self, table: LiveTable, rows: Indexes, names: Collection[str] | None = None
    ) -> AsyncIterator[tuple[Rows, Indexes]]:
        """Something that holds these rows of the table, and their places in it.

        With `names`, it need have only those columns.
        """
        if not table.sealed_as and (found := await self._from_parts(table, rows, names)):
            block, places = found
            columns = {
                name: Ragged(column.values, column.starts, column.lengths)
                for name, column in block.lists.items()
            }
            yield Rows(columns, block.source, has_tensors=bool(table.media_model)), places
            return
        assert table.sealed_as
        async with self._cache.reading(table.sealed_as) as opened:
            yield opened.table, rows

    async def _from_parts(
        self, table: LiveTable, rows: Indexes, names: Collection[str] | None
    ) -> tuple[RowBlock, Indexes] | None:
        """Copies rows together, unless one part has them all. None if a seal took the parts."""
        before, blocks = table.rows_before, []
        for number, run in itertools.groupby(
            rows.tolist(), lambda row: bisect.bisect(before, row) - 1
        ):
            if (part := await self._part(table, number)) is None:
                return None
            if names is not None:
                part = RowBlock({n: part.lists[n] for n in names if n in part.lists}, part.source)
            places = np.fromiter(run, np.int64) - before[number]
            if len(places) == len(rows):
                return part, places
            blocks.append(part.take(places))
        return RowBlock.joined(blocks), np.arange(len(rows))

    async def _part(self, table: LiveTable, number: int) -> RowBlock | None:
        key, name = (table.id, number), parts.part_name(table.id, number)
        if (kept := self._kept.get(key)) is None:
            if key not in self._loading:
                read = (table.history.shelf, name, table.puts[number])
                self._loading[key] = asyncio.ensure_future(
                    self._cache.in_thread(parts.read_body, *read)
                )
                self._loading[key].add_done_callback(lambda _: self._loading.pop(key))
            if (body := await asyncio.shield(self._loading[key])) is None:
                await table.refresh()
                if table.sealed_as:
                    return None
                raise parts.damaged(name)
            kept = self._kept.get(key) or self.keep(table, number, body)
        return kept[0]

    def keep(self, table: LiveTable, number: int, body: memoryview) -> tuple[RowBlock, int]:
        """Holds a part in memory for the readers that are about to ask for it."""
        kept = self._kept[table.id, number] = part_rows(table, number, body), len(body)
        return kept

    def expire(self) -> None:
        self._kept.expire()


def part_rows(table: LiveTable, number: int, body: memoryview) -> RowBlock:
    """The rows of a part that has any. Their records are counted from the table's first."""
    put = table.puts[number]
    if put.bare_type:
        block = _bare_block(body, put.report["rows"], put.bare_type)
    else:
        file = pa.ipc.open_file(pa.py_buffer(body[: put.table_bytes]))
        block = RowBlock.joined([_block(file.get_batch(n)) for n in range(file.num_record_batches)])
    indexes = block.lists["record_indexes"]
    shifted = Lists(indexes.values + table.records_before[number], indexes.lengths)
    return RowBlock(block.lists | {"record_indexes": shifted}, block.source)


def _block(batch: Any) -> RowBlock:
    lists = {
        name: Lists(np.from_dlpack(column.values), np.diff(np.from_dlpack(column.offsets)))
        for name, column in zip(batch.schema.names, batch.columns, strict=True)
        if name != "source"
    }
    return RowBlock(lists, np.from_dlpack(batch["source"]).view(np.int32))


def _bare_block(body: memoryview, rows: int, kind: str) -> RowBlock:
    """Rows that are each one whole record."""
    lengths = np.frombuffer(body, "<u4", rows).astype(np.int64)
    ones, zeros = np.ones(rows, np.int64), np.zeros(rows, np.int32)
    lists = {
        "input_ids": Lists(np.frombuffer(body, kind, offset=4 * rows), lengths),
        "segments": Lists(lengths.astype(np.int32), ones),
        "record_files": Lists(zeros, ones),
        "record_indexes": Lists(np.arange(rows), ones),
    }
    return RowBlock(lists, zeros)
