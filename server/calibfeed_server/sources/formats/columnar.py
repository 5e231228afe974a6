"""What Parquet and Arrow files share: batches of rows, of which only those asked for are kept."""

import abc
import copyreg
import functools
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from calibfeed_server.sources.formats import export_labels
from calibfeed_server.sources.formats.arrow_arrays import is_movable, row_sizes, rows_at
from calibfeed_server.sources.formats.arrow_runs import ArrowRows, RowParser, SpooledRecords
from calibfeed_server.sources.formats.arrow_values import check_row, depth_of
from calibfeed_server.sources.formats.base import BadRecord, Reader
from calibfeed_server.sources.formats.json_values import too_deep
from calibfeed_server.sources.records import Pick, Positions, Record, Run, as_picks, picks_of
from calibfeed_server.sources.vocabulary import TOKENS

# Says whether any row from the first number up to the second is needed.
Wanted = Callable[[int, int], bool]

# A batch has at most so many rows, and about so many bytes.
_BATCH_ROWS = 256
_BATCH_BYTES = 1024**2
# Picked rows go to disk in pieces of this size.
_PIECE_BYTES = 4 * 1024**2

# Picked rows are pickled, and this is the one kind of Arrow's values that cannot be by itself.
copyreg.pickle(pa.MonthDayNano, lambda value: (tuple, (tuple(value),)))


def rows_in_a_batch(rows: int, size: int) -> int:
    """How many rows make a batch, if so many `rows` have `size` bytes."""
    return min(max(_BATCH_BYTES * rows // max(size, 1), 1), _BATCH_ROWS)


class ColumnarReader(Reader):
    """A reader of a format that decodes to Arrow's batches. A subclass adds `count`."""

    kind: str  # The format's name, for messages.
    all_columns: Sequence[str] = ()  # A record has `UNREAD` for those that the batches leave out.
    makes_own_offsets = False  # If not, a batch's offsets come from the file, and are checked.
    _movable: bool | None = None

    @abc.abstractmethod
    def batches(self, wanted: Wanted) -> Iterator[tuple[int, Any]]:
        """Batches of `rows_in_a_batch`, each after the index of its first row.

        Those not wanted may be left out.
        """

    def without_values(self, index: int) -> Container[str]:
        """The columns that are known to be null or empty in this row, without reading them."""
        return ()

    @property
    def parser(self) -> RowParser:
        settings = self.reading.settings
        return RowParser(self.number, self.shard.name, self.kind, settings, self.all_columns)

    def check_schema(self, schema: Any) -> None:
        settings = self.reading.settings
        if 1 + max((depth_of(field.type) for field in schema), default=0) > settings.max_nesting:
            raise too_deep(self.shard.name, settings)
        self._check_vocabulary(schema)
        if any(map(_has_typed_arguments, schema)):
            self.reading.note(
                "Tool calls are stored in typed columns, which have one order of keys and one type "
                "of number for all rows. To keep calls exactly, store them as JSON text."
            )

    def _check_vocabulary(self, schema: Any) -> None:
        reading, label = self.reading, (schema.metadata or {}).get(export_labels.KEY.encode())
        reads_ids = TOKENS in schema.names and not (reading.source.text or reading.source.messages)
        if label and reads_ids and reading.vocabulary and label not in reading.checked_labels:
            export_labels.check(label, self.shard.name, reading.vocabulary())
            reading.checked_labels.add(label)

    def check_total_size(self, size: int) -> None:
        what = f"{self.shard.name}, decompressed,"
        self.reading.settings.enforce("max_decompressed_bytes", size, what)

    def sequence(self, start: int, stop: int | None) -> Iterator[Pick]:
        end = 2**63 if stop is None else stop
        with self.parser.explained():
            for first, batch in self.batches(lambda low, high: start < high and low < end):
                last = first + batch.num_rows
                indexes = np.arange(max(first, start), min(last, end))
                if len(indexes) and self.can_move(batch, indexes - first):
                    rows = batch.slice(indexes[0] - first, len(indexes))
                    yield from picks_of(self.arrow_rows(rows, indexes))
                else:
                    parse = functools.partial(self.parse, batch, first)
                    yield from as_picks(map(parse, indexes.tolist()))
                if last >= end:
                    return

    def pick(self, indexes: Positions) -> list[Run]:
        """Copies the rows to disk in one pass, so that memory does not limit their number."""
        spool = self.reading.content
        start, size = spool.size, 0
        runs: list[Run] = []
        waiting: list[tuple[Any, Positions]] = []

        def within(low: int, high: int) -> Positions:
            return indexes[indexes.searchsorted(low) : indexes.searchsorted(high)]

        def flush() -> None:
            nonlocal size
            if waiting:
                batch = pa.concat_batches([rows for rows, _ in waiting])
                own = np.concatenate([own for _, own in waiting])
                runs.append(self.arrow_rows(batch, own).spooled(spool))
                waiting.clear()
                size = 0
            self.check_total_size(spool.size - start)

        with self.parser.explained():
            for first, batch in self.batches(lambda low, high: len(within(low, high)) > 0):
                if not len(own := within(first, first + batch.num_rows)):
                    continue
                if self.can_move(batch, own - first):
                    waiting.append((rows := rows_at(batch, own - first), own))
                    if (size := size + rows.get_total_buffer_size()) >= _PIECE_BYTES:
                        flush()
                else:
                    flush()
                    parse = functools.partial(self.parse, batch, first)
                    runs.append(SpooledRecords(spool, own, parse))
            flush()
            if sum(len(run.sizes) for run in runs) < len(indexes):
                raise ValueError("it has fewer rows than it declares")
        return runs

    def can_move(self, batch: Any, places: Positions) -> bool:
        """Whether Arrow can copy these rows, which ascend. If not, they are parsed one by one."""
        if self._movable is None:
            self._movable = bool(batch.num_columns) and all(map(is_movable, batch.schema.types))
        if self.makes_own_offsets or not self._movable:
            return self._movable
        try:
            for column in batch.slice(places[0], places[-1] + 1 - places[0]).columns:
                check_row(column)
        except (BadRecord, ValueError):
            return False
        return True

    def arrow_rows(self, batch: Any, indexes: Positions) -> ArrowRows:
        partial = len(self.all_columns) > batch.num_columns
        empty = list(map(self.without_values, indexes.tolist())) if partial else ()
        return ArrowRows(self.parser, indexes, row_sizes(batch), batch, empty)

    def parse(self, batch: Any, first: int, index: int) -> Record:
        partial = len(self.all_columns) > batch.num_columns
        empty = self.without_values(index) if partial else ()
        return self.parser.record(batch.slice(index - first, 1), index, empty)


def _has_typed_arguments(field: Any) -> bool:
    """Whether a column holds the arguments of calls as objects, of which Arrow loses details."""
    if field.name == "arguments" and pa.types.is_struct(field.type):
        return True
    return any(_has_typed_arguments(field.type.field(at)) for at in range(field.type.num_fields))
