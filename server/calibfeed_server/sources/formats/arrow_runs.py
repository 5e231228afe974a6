"""Rows of a Parquet or Arrow file that are found, but are not yet Python's values."""

import contextlib
import pickle
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from calibfeed.contract.errors import CalibfeedError, InvalidRequest
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.sources.formats.arrow_arrays import number_lists, rows_at
from calibfeed_server.sources.formats.arrow_values import check_row, row_value
from calibfeed_server.sources.formats.base import BadRecord, Spool, is_system_fault
from calibfeed_server.sources.records import (
    UNREAD,
    Fetch,
    NumberColumns,
    Parsed,
    Positions,
    Record,
    Run,
)


@dataclass(frozen=True)
class RowParser:
    """Makes records of one file's rows. It can be pickled."""

    number: int
    name: str
    kind: str  # The format's name, for messages.
    settings: Settings
    all_columns: Sequence[str]  # A record has `UNREAD` for those that its batch leaves out.

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        """Turns Arrow's errors into ones that name the file and say what to do."""
        try:
            yield
        except MemoryError:
            what = f"Reading {self.name}, which may be damaged,"
            raise self.settings.exceeded("max_build_memory", what) from None
        except (pa.ArrowException, OSError, ValueError) as error:
            if is_system_fault(error):
                raise
            raise InvalidRequest(
                f"{self.name} is not a whole {self.kind} file ({str(error).strip():.200}). "
                "Copy it again, or pass its real format=."
            ) from None

    def record(self, row: Any, index: int, empty: Container[str]) -> Record:
        """`row` is a batch of one row. `empty` names columns that it leaves out and are empty."""
        where = f"{self.name} row {index + 1}"
        try:
            size = sum(map(check_row, row.columns))
            self.settings.enforce("max_record_bytes", size, f"The size of {where}")
            value = row_value(row, where, self.settings)
        except BadRecord as error:
            return Record(self.number, index, where, None, str(error))
        if len(self.all_columns) > row.num_columns:
            value = {name: None if name in empty else UNREAD for name in self.all_columns} | value
        return Record(self.number, index, where, value, size=size)


@dataclass(eq=False)
class ArrowRows(Run):
    """Rows in a batch whose offsets are sound, in memory or in a spool."""

    parser: RowParser
    indexes: Positions
    sizes: Positions
    stored: Any  # The batch, or a `SpooledBatch`.
    # If the batch leaves out columns: for each row, those of them that are known to be empty.
    empty: Sequence[Container[str]] = ()

    @property
    def group(self) -> int:
        return self.parser.number

    @contextlib.contextmanager
    def _batch(self) -> Iterator[Any]:
        with self.parser.explained():
            if isinstance(self.stored, SpooledBatch):
                with self.stored.spool.mapped(self.stored.start, self.stored.size) as view:
                    yield pa.ipc.read_record_batch(pa.py_buffer(view), self.stored.schema)
            else:
                yield self.stored

    def record(self, place: int) -> Record:
        with self._batch() as batch:
            empty = self.empty[place] if self.empty else ()
            return self.parser.record(batch.slice(place, 1), int(self.indexes[place]), empty)

    def gather(self, parts: Sequence[tuple["ArrowRows", Positions]]) -> "ArrowRows":
        batches = []
        for run, places in parts:
            with run._batch() as batch:
                batches.append(rows_at(batch, places))
        return ArrowRows(
            self.parser,
            np.concatenate([run.indexes[places] for run, places in parts]),
            np.concatenate([run.sizes[places] for run, places in parts]),
            batches[0] if len(batches) == 1 else pa.concat_batches(batches),
            [run.empty[at] for run, places in parts if run.empty for at in places.tolist()],
        )

    def spooled(self, spool: Spool) -> "ArrowRows":
        """The same rows, on disk."""
        data = self.stored.serialize()
        spool.append(bytes(-spool.size % 64))  # Arrow's buffers are aligned.
        stored = SpooledBatch(spool, spool.size, data.size, self.stored.schema)
        spool.append(data)
        return ArrowRows(self.parser, self.indexes, self.sizes, stored, self.empty)

    def number_columns(self) -> NumberColumns | None:
        # `sizes` may lack the few bytes of offsets that `record` counts against the limit.
        if self.empty or 2 * self.sizes.max() + 1024 > self.parser.settings.max_record_bytes:
            return None
        columns = number_lists(self.stored)
        files = np.full(len(self.indexes), self.parser.number)
        return NumberColumns(files, self.indexes, columns) if columns else None


@dataclass(frozen=True)
class SpooledBatch:
    spool: Spool
    start: int
    size: int
    schema: Any


class SpooledRecords(Run):
    """Rows that Arrow cannot move cheaply or safely. They are parsed at once, and wait on disk."""

    def __init__(self, spool: Spool, indexes: Positions, parse: Callable[[int], Record]) -> None:
        self.indexes, self._spool = indexes, spool
        starts = [spool.size]
        for index in indexes.tolist():
            try:
                spool.append(pickle.dumps(parse(index)))
            except CalibfeedError as error:  # It counts only if the sample gets so far.
                spool.append(pickle.dumps(error))
            starts.append(spool.size)
        self._starts, self.sizes = np.array(starts), np.diff(starts)

    def _load(self, place: int) -> Record | CalibfeedError:
        data = self._spool.read(self._starts[place], int(self.sizes[place]))
        found: Record | CalibfeedError = pickle.loads(data)
        return found

    def record(self, place: int) -> Record:
        return Parsed([self._load(place)]).record(0)

    def gather(self, parts: Sequence[tuple["SpooledRecords", Positions]]) -> Parsed:
        return Parsed([run._load(at) for run, places in parts for at in places.tolist()])


@dataclass(eq=False)
class RemoteRows(Run):
    """Rows of one row group of a remote file, by their numbers. Whoever maps them reads them."""

    file: int
    row_group: int
    indexes: Positions
    sizes: Positions
    fetch: Fetch | None = None

    is_remote = True

    @property
    def group(self) -> tuple[int, int]:
        return self.file, self.row_group

    def record(self, place: int) -> Record:
        assert self.fetch, "A batch is loaded before its records are parsed."
        return self.fetch(self.file, self.indexes[place : place + 1]).record(0)

    def gather(self, parts: Sequence[tuple["RemoteRows", Positions]]) -> "RemoteRows":
        indexes = np.concatenate([run.indexes[places] for run, places in parts])
        sizes = np.concatenate([run.sizes[places] for run, places in parts])
        return RemoteRows(self.file, self.row_group, indexes, sizes)

    def loaded(self, fetch: Fetch) -> Run:
        try:
            return fetch(self.file, self.indexes)
        except InvalidRequest:  # The rows before a damaged page may be all that the table needs.
            return RemoteRows(self.file, self.row_group, self.indexes, self.sizes, fetch)
        except CalibfeedError as error:
            return Parsed([error] * len(self.indexes))
