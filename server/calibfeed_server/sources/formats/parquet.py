"""Parquet. Pages are streamed, so memory does not depend on the size of a row group."""

import bisect
import collections
import contextlib
import functools
import itertools
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from calibfeed_server.sources.formats import compression
from calibfeed_server.sources.formats.arrow_arrays import is_movable, rows_at
from calibfeed_server.sources.formats.arrow_runs import RemoteRows
from calibfeed_server.sources.formats.base import FileFormat, Reading
from calibfeed_server.sources.formats.columnar import ColumnarReader, Wanted, rows_in_a_batch
from calibfeed_server.sources.formats.writing import Export
from calibfeed_server.sources.records import Pick, Positions, Run, picks_of
from calibfeed_server.sources.shard import Shard
from calibfeed_server.sources.vocabulary import BESIDE_A_CHAT, FOR_THE_MODEL, fold

_BUFFER_BYTES = 256 * 1024
# A row group is read from its start. If it were larger, and each worker read its own rows of it,
# they would download the same bytes many times over.
_LARGEST_NAMED_GROUP = 16 * 1024**2
# A process keeps its place in so many row groups, and so many rows behind it, since a sample takes
# rows from several groups in turn and shuffles neighbours.
_CURSORS = 32
_ROWS_BEHIND = 128
_cursors_lock = threading.Lock()


class ParquetReader(ColumnarReader):
    kind = "Parquet"
    makes_own_offsets = True

    def __init__(self, number: int, shard: Shard, reading: Reading) -> None:
        """Reads the footer. A compressed file is first unpacked, as Parquet is read by seeking."""
        super().__init__(number, shard, reading)
        self._seekable = shard
        self._empty: dict[int, set[str]] = {}
        if (shard.path or not shard.name.endswith(".parquet")) and compression.codec_of(shard):
            path = reading.scratch / f"{number}.parquet"
            with path.open("wb") as file:
                file.writelines(compression.chunks(shard, reading.settings))
            self._seekable = Shard.local(shard.name, path)
        with self.parser.explained(), self._open(None) as file:
            self.check_schema(file.schema_arrow)
            self.all_columns, self._footer = file.schema_arrow.names, file.metadata
            self._can_name = all(map(is_movable, file.schema_arrow.types))
            groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
            self._starts: list[int] = [0, *itertools.accumulate(g.num_rows for g in groups)]
            self._sizes = [group.total_byte_size for group in groups]
            if any(group.num_rows < 0 for group in groups) or self.count() != self._footer.num_rows:
                raise ValueError("its counts of rows disagree")
        self.check_total_size(sum(self._sizes))

    @contextlib.contextmanager
    def _open(self, footer: Any) -> Iterator[Any]:
        # Imported here, as it costs a build from a text file tens of milliseconds.
        from pyarrow.parquet import ParquetFile

        shard = self._seekable
        with pa.OSFile(str(shard.path)) if shard.path else shard.open() as file:
            yield ParquetFile(file, metadata=footer, buffer_size=_BUFFER_BYTES, pre_buffer=False)

    def _needed_columns(self) -> list[str] | None:
        """The columns that the source's options can use, or None if any column may count.

        The others may be large. A processor needs them all, since any of them may hold media.
        """
        names, named = self.all_columns, self.reading.named_columns()
        if self.reading.media or named.isdisjoint(map(fold, names)) or "." in "".join(names):
            return None
        # Beside a named chat, the report says what else a record holds for the model.
        named |= {*BESIDE_A_CHAT, *(FOR_THE_MODEL if self.reading.source.messages else ())}
        return [name for name in names if fold(name) in named]

    def without_values(self, index: int) -> set[str]:
        """By the footer's statistics, which tell only of a row group as a whole."""
        number = bisect.bisect_right(self._starts, index) - 1
        if number not in self._empty:
            group = self._footer.row_group(number)
            filled = {
                self._footer.schema.column(at).path.split(".")[0]
                for at in range(group.num_columns)
                if self._footer.schema.column(at).logical_type.type != "UNKNOWN"  # Arrow's null.
                and _has_values(group.column(at))
            }
            self._empty[number] = set(self.all_columns) - filled
        return self._empty[number]

    def count(self, enough: int | None = None) -> int:
        return self._starts[-1]

    def estimate(self) -> float:
        return self.count()

    def entry_points(self) -> list[int]:
        return self._starts[:-1]

    def batches(self, wanted: Wanted) -> Iterator[tuple[int, Any]]:
        columns = self._needed_columns()
        with self._open(self._footer) as file:
            for group, (first, stop) in enumerate(itertools.pairwise(self._starts)):
                if first == stop or not wanted(first, stop):
                    continue
                rows = rows_in_a_batch(stop - first, self._sizes[group])
                for batch in file.iter_batches(rows, [group], columns, use_threads=False):
                    yield first, batch
                    first += batch.num_rows
                    if not wanted(first, stop):
                        break

    def named(self, start: int, stop: int | None) -> Iterator[Pick]:
        """With a processor, the plan must know which rows hold media, so none is left unread."""
        if self._seekable.path:
            yield from self.sequence(start, stop)
            return
        if self.reading.media or not self._can_name or not self.all_columns:
            yield from super().named(start, stop)
            return
        for group, (first, end) in enumerate(itertools.pairwise(self._starts)):
            low, high = max(first, start), end if stop is None else min(end, stop)
            if low < high and self._sizes[group] > _LARGEST_NAMED_GROUP:
                yield from super().named(low, high)
            elif low < high:
                indexes = np.arange(low, high)
                sizes = np.broadcast_to(self._sizes[group] // (end - first), len(indexes))
                rows = RemoteRows(self.number, group, indexes, sizes, lambda _, at: self.fetch(at))
                yield from picks_of(rows)

    def fetch(self, indexes: Positions) -> Run:
        """Reads rows of one row group. It goes on where the last call for that group left off."""
        group = bisect.bisect_right(self._starts, indexes[0]) - 1
        first, stop = self._starts[group : group + 2]
        cursors, key = self.reading.cursors, (self.number, group)
        with _cursors_lock:
            cursor = cursors.pop(key, None)
        if cursor is None or cursor.held[0][0] > indexes.min():
            cursor = _Cursor(self.batches(lambda low, high: first <= low < stop))
        with self.parser.explained():
            rows = self.arrow_rows(cursor.rows(indexes), indexes)
        with _cursors_lock:
            cursors[key] = cursor
            if len(cursors) > _CURSORS:
                del cursors[next(iter(cursors))]
        return rows


class _Cursor:
    """A place in a row group that is being read, and the batches just before it."""

    def __init__(self, batches: Iterator[tuple[int, Any]]) -> None:
        self._batches = batches
        self._end = 0
        self.held: collections.deque[tuple[int, Any]] = collections.deque()

    def rows(self, indexes: Positions) -> Any:
        low, high = indexes.min(), indexes.max()
        while self._end <= high:
            if (found := next(self._batches, None)) is None:
                raise ValueError("it has fewer rows than it declares")
            self.held.append(found)
            self._end = found[0] + found[1].num_rows
            self._forget(low - _ROWS_BEHIND)
        batches = [batch for _, batch in self.held]
        joined = batches[0] if len(batches) == 1 else pa.concat_batches(batches)
        rows = rows_at(joined, indexes - self.held[0][0])
        self._forget(high - _ROWS_BEHIND)
        return rows

    def _forget(self, before: int) -> None:
        while len(self.held) > 1 and self.held[1][0] <= before:
            self.held.popleft()


def _has_values(chunk: Any) -> bool:
    """Whether a column of a row group may hold more than nulls, empty lists and empty text."""
    if (statistics := chunk.statistics) is None:
        return True
    is_text = chunk.physical_type == "BYTE_ARRAY" and statistics.has_min_max
    return bool(statistics.num_values) and not (is_text and statistics.max_raw == b"")


def _write(export: Export) -> Iterator[bytes]:
    from pyarrow.parquet import ParquetWriter

    return export.through_arrow(functools.partial(ParquetWriter, compression="zstd"))


FORMAT = FileFormat(ParquetReader, (_write,), magic=(b"PAR1\x15",), read_from_end=True)
