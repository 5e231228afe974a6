"""The rows in the bytes of one part, and chosen rows of several parts joined together."""

import array
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from calibfeed.contract.wire.blocks import id_type
from calibfeed_server.store.live.table import LiveTable
from calibfeed_server.store.row_blocks import Lists, RowBlock
from calibfeed_server.store.table import Ragged

_BOUND_BYTES = 8  # What `Part.views` keeps for each row: where its values start.


class Part:
    """A part that has rows. Only what is asked for is taken from its bytes."""

    def __init__(self, table: LiveTable, number: int, body: memoryview) -> None:
        self._body = body
        self._put = table.puts[number]
        self._records_before = table.records_before[number]
        self._id_type = id_type(table.terms["model"]["vocab_size"])
        self._columns: dict[str, tuple[memoryview, array.array[int]]] = {}
        # Its memory. The body keeps the whole part alive, with its description. Unless the ids are
        # stored as readers get them, there may be copies of them.
        copies = 0 if self._put.bare_type == self._id_type.str else 2
        whole = memoryview(body.obj).nbytes
        self.size = whole + copies * len(body) + _BOUND_BYTES * self._put.report["rows"]

    def block(self) -> RowBlock:
        """All columns. The records are counted from the table's first."""
        if self._put.bare_type:
            block = _bare_block(self._bare_ids())
        else:
            file = pa.ipc.open_file(pa.py_buffer(self._body[: self._put.table_bytes]))
            batches = map(file.get_batch, range(file.num_record_batches))
            block = RowBlock.joined(list(map(_arrow_block, batches)))
        indexes = block.lists["record_indexes"]
        shifted = Lists(indexes.values + self._records_before, indexes.lengths)
        return RowBlock(block.lists | {"record_indexes": shifted}, block.source)

    def views(self, name: str, places: Iterable[int]) -> list[memoryview]:
        """The values that these rows have in a column. Ids are of the type that readers get."""
        if name not in self._columns:
            only_ids = name == "input_ids" and self._put.bare_type
            found = {name: self._bare_ids()} if only_ids else self.block().lists
            for each, (values, lengths) in found.items():
                own = values.astype(self._id_type, copy=False) if each == "input_ids" else values
                bounds = array.array("q", itertools.accumulate(lengths.tolist(), initial=0))
                self._columns[each] = own.data, bounds
        view, bounds = self._columns[name]
        return [view[bounds[place] : bounds[place + 1]] for place in places]

    def _bare_ids(self) -> Lists:
        rows = self._put.report["rows"]
        lengths = np.frombuffer(self._body, "<u4", rows).astype(np.int64)
        return Lists(np.frombuffer(self._body, self._put.bare_type, offset=4 * rows), lengths)


def joined_column(name: str, chosen: list[tuple[Part, list[int]]]) -> Ragged:
    """Copies a column's values of chosen rows together.

    It uses `bytes.join`, since NumPy would give the GIL to the threads of puts after each row.
    """
    views = [view for part, places in chosen for view in part.views(name, places)]
    lengths = np.fromiter(map(len, views), np.int64, len(views))
    values = np.frombuffer(b"".join(views), views[0].format)
    return Ragged(values, lengths.cumsum() - lengths, lengths)


def _arrow_block(batch: Any) -> RowBlock:
    lists = {
        name: Lists(np.from_dlpack(column.values), np.diff(np.from_dlpack(column.offsets)))
        for name, column in zip(batch.schema.names, batch.columns, strict=True)
        if name != "source"
    }
    return RowBlock(lists, np.from_dlpack(batch["source"]).view(np.int32))


def _bare_block(ids: Lists) -> RowBlock:
    """Rows that are each one whole record."""
    rows = len(ids.lengths)
    ones, zeros = np.ones(rows, np.int64), np.zeros(rows, np.int32)
    lists = {
        "input_ids": ids,
        "segments": Lists(ids.lengths.astype(np.int32), ones),
        "record_files": Lists(zeros, ones),
        "record_indexes": Lists(np.arange(rows), ones),
    }
    return RowBlock(lists, zeros)
