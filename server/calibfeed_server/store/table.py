"""The Arrow file of a dataset: written a few megabytes at a time, read through one memory map."""

import array
import contextlib
import mmap
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from calibfeed.contract.errors import NotFound
from calibfeed.contract.wire.packed import PACKED
from calibfeed_server.runtime.settings import MIB, Settings
from calibfeed_server.store.hashed_file import HashedFile
from calibfeed_server.store.row_blocks import Lists, RowBlock

T = TypeVar("T")

TABLE_FILE = "table.arrow"

# Every column but `source` is a large_list of one of these types.
_LISTS: dict[str, type[np.generic]] = {
    "input_ids": np.int32,
    "loss_mask": np.uint8,
    "segments": np.int32,
    "record_files": np.int32,
    "record_indexes": np.int64,
    PACKED: np.uint8,
}

# Record batches end where the rows say, never where a chunk of work did, so that the file's bytes
# depend on its rows alone.
_BATCH_BYTES = 4 * MIB
_BATCH_ROWS = 8192


def list_columns(*, loss_mask: bool, packed: bool) -> list[str]:
    """The names of a table's columns, apart from `source`."""
    optional = {"loss_mask": loss_mask, PACKED: packed}
    return [name for name in _LISTS if optional.get(name, True)]


@dataclass(slots=True)
class Row:
    input_ids: NDArray[np.int32]
    source: int  # Index into the recipe's sources.
    segments: Sequence[int]  # Lengths that sum to the row's. Positions restart at each.
    record_files: Sequence[int]  # With `record_indexes`: the records that the row was made from.
    record_indexes: Sequence[int]
    loss_mask: NDArray[np.uint8] | None = None
    packed: NDArray[np.uint8] | None = None  # A processor's tensors.

    @property
    def nbytes(self) -> int:
        return self.input_ids.nbytes + (0 if self.packed is None else self.packed.nbytes)


class TableWriter:
    """Writes rows to a table's file, which is complete once its `with` block ends normally."""

    def __init__(
        self,
        path: Path,
        settings: Settings,
        *,
        loss_mask: bool,
        packed: bool = False,
        has_spare_core: Callable[[], bool] = lambda: False,
    ) -> None:
        self.num_rows = 0
        self._settings = settings
        self._lists = list_columns(loss_mask=loss_mask, packed=packed)
        fields = [(name, pa.large_list(pa.from_numpy_dtype(_LISTS[name]))) for name in self._lists]
        self._schema = pa.schema([*fields, ("source", pa.int32())])
        self._file = HashedFile(path, has_spare_core)
        self._writer = pa.ipc.new_file(self._file, self._schema)
        self._start_batch()

    @property
    def digest(self) -> str:
        """The SHA-256 of the file, once it is complete."""
        return self._file.digest

    def _start_batch(self) -> None:
        # Rows are copied as they come, since a view would keep all that is around it in memory.
        self._values = {name: bytearray() for name in self._lists}
        self._lengths = {name: array.array("q") for name in self._lists}
        self._sources = array.array("i")
        self._pending_bytes = 0

    def append(self, row: Row) -> None:
        for name in self._lists:
            values = () if getattr(row, name) is None else getattr(row, name)
            self._values[name] += np.ascontiguousarray(values, _LISTS[name]).data
            self._lengths[name].append(len(values))
        self._sources.append(row.source)
        self._count(1, row.nbytes)

    def extend(self, block: RowBlock) -> None:
        """Appends many rows, far faster. The file is the same however they are cut into blocks."""
        totals = np.append(0, np.cumsum(block.sizes))
        start = 0
        while start < len(block):
            filling = int(totals.searchsorted(totals[start] + _BATCH_BYTES - self._pending_bytes))
            stop = min(filling, start + _BATCH_ROWS - len(self._sources), len(block))
            part = block if stop - start == len(block) else block.take(slice(start, stop))
            for name in self._lists:
                values, lengths = part.lists[name]
                self._values[name] += np.ascontiguousarray(values, _LISTS[name]).data
                self._lengths[name].frombytes(lengths.astype(np.int64).tobytes())
            self._sources.frombytes(part.source.astype(np.int32).tobytes())
            self._count(len(part), int(totals[stop] - totals[start]))
            start = stop

    def _count(self, rows: int, size: int) -> None:
        self.num_rows += rows
        self._pending_bytes += size
        if self._pending_bytes >= _BATCH_BYTES or len(self._sources) >= _BATCH_ROWS:
            self._flush()
            self._file.start_syncing()

    def _flush(self) -> None:
        if not self._sources:
            return
        columns = [
            _list_array(Lists(np.frombuffer(values, _LISTS[name]), np.array(self._lengths[name])))
            for name, values in self._values.items()
        ]
        columns.append(_array(np.array(self._sources, np.int32)))
        batch = pa.RecordBatch.from_arrays(columns, schema=self._schema)
        size = self._file.tell() + batch.nbytes
        self._settings.enforce("max_table_bytes", size, f"The table, at {size:,} bytes so far,")
        self._writer.write_batch(batch)
        self._start_batch()

    def __enter__(self) -> "TableWriter":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            with self._file:
                self._flush()
                self._writer.close()
        else:
            with contextlib.suppress(OSError):  # The disk's error must not hide the first one.
                self._file.close()


def _array(values: NDArray[Any]) -> Any:
    """Wraps values as an Arrow array. `pa.array` would import pandas, which is slow to load."""
    kind = pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values)])


def list_array(rows: list[Any], dtype: type[np.generic]) -> Any:
    return _list_array(Lists.of(rows, dtype))


def _list_array(lists: Lists) -> Any:
    offsets = np.append(0, np.cumsum(lists.lengths, dtype=np.int64))
    return pa.LargeListArray.from_arrays(_array(offsets), _array(lists.values))


@dataclass(frozen=True)
class Ragged:
    """A list column. Row `i` is `values[starts[i] : starts[i] + lengths[i]]`.

    `values` views the whole file, so rows are found by arithmetic whichever record batch holds
    them, and neighbours in one record batch are neighbours in `values`.
    """

    values: NDArray[Any]
    starts: NDArray[np.int64]
    lengths: NDArray[np.int64]

    def __getitem__(self, row: int) -> NDArray[Any]:
        start = self.starts[row]
        return self.values[start : start + self.lengths[row]]


class Rows:
    """Rows that can be served, column by column."""

    def __init__(
        self, columns: dict[str, Ragged], source: NDArray[np.int32], *, has_tensors: bool
    ) -> None:
        self.num_rows = len(source)
        self.input_ids = columns["input_ids"]
        self.loss_mask = columns.get("loss_mask")
        self.packed = columns[PACKED] if has_tensors else None
        self.source = source
        self._columns = columns

    # These are looked up on use, since a live table's reader is given only the columns it needs.

    @property
    def segments(self) -> Ragged:
        return self._columns["segments"]

    @property
    def record_files(self) -> Ragged:
        return self._columns["record_files"]

    @property
    def record_indexes(self) -> Ragged:
        return self._columns["record_indexes"]

    def guarded(self, messages: Iterator[T]) -> Iterator[T]:
        """Passes on messages made from these rows. Rows in memory need no guard."""
        return messages


class Table(Rows):
    """A read-only table. It stays whole while it is referenced, even if its file is removed."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._opened_as = self._state()
        self._buffer = pa.py_buffer(mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ))
        self.arrow = pa.ipc.open_file(self._buffer).read_all()
        columns = {name: self._ragged(name) for name in _LISTS if name in self.arrow.schema.names}
        source = _joined(
            [np.frombuffer(c.buffers()[1], np.int32, len(c)) for c in self.arrow["source"].chunks],
            np.int32,
        )
        has_tensors = PACKED in columns and bool(columns[PACKED].lengths.any())
        super().__init__(columns, source, has_tensors=has_tensors)

    def guarded(self, messages: Iterator[T]) -> Iterator[T]:
        """Passes on messages made from this table, and raises if its file has been written to.

        The check after making each one keeps wrong bytes from being sent. The one before keeps a
        shortened file from being read, which would end the process.
        """
        self._check_unchanged()
        for message in messages:
            self._check_unchanged()
            yield message
            self._check_unchanged()

    def _check_unchanged(self) -> None:
        if self._state() != self._opened_as:
            raise NotFound("The table's file was written to while it was read. Ask for it again.")

    def _state(self) -> tuple[int, int]:
        stat = os.fstat(self._descriptor)
        return stat.st_size, stat.st_mtime_ns

    def _ragged(self, name: str) -> Ragged:
        dtype = np.dtype(_LISTS[name])
        starts, lengths = [], []
        for chunk in self.arrow[name].chunks:
            _, offset_buffer, _, value_buffer = chunk.buffers()
            offsets = np.frombuffer(offset_buffer, np.int64, len(chunk) + 1)
            first = value_buffer.address - self._buffer.address if offsets[-1] else 0
            starts.append(offsets[:-1] + first // dtype.itemsize)
            lengths.append(np.diff(offsets))
        values = np.frombuffer(self._buffer, dtype, self._buffer.size // dtype.itemsize)
        return Ragged(values, _joined(starts, np.int64), _joined(lengths, np.int64))


def _joined(parts: list[NDArray[Any]], dtype: type[np.generic]) -> NDArray[Any]:
    return np.concatenate([np.empty(0, dtype), *parts])
