"""A share's rows, taken from the table's memory map one message's worth at a time."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibfeed.contract.options import one_of
from calibfeed.contract.wire.blocks import MESSAGE_BYTES, Block, Tensor, id_type
from calibfeed.contract.wire.packed import PACKED
from calibfeed_server.serving.shares import Indexes, Share
from calibfeed_server.store.table import Ragged, Rows

check_extra_tensor = one_of("row_id", "is_repeat", "segments")

# The first batch should not wait for the copying of many others.
_FIRST_MESSAGE_BYTES = 16 * 1024

# These double a stream's rate, and cost a few MiB while it stalls. So only the first few get them.
_LARGE_MESSAGE_BYTES = 1024**2
_FEW_STREAMS = 16

# Bounds the arithmetic for one message, and its row lengths, when rows are very short.
_MOST_ROWS = 4096

# A row's id, its mark and a segment.
ROW_BYTES = 16


@dataclass(frozen=True)
class Sizes:
    """The bytes that a stream's first message, and each later one, may hold."""

    first: int
    most: int

    @classmethod
    def for_stream(cls, open_streams: int, *, dynamic: bool) -> "Sizes":
        """Chooses a new stream's sizes. The few batches of a dynamic call are sent together."""
        most = _LARGE_MESSAGE_BYTES if open_streams <= _FEW_STREAMS else MESSAGE_BYTES
        return cls(most if dynamic else _FIRST_MESSAGE_BYTES, most)


def gather(
    table: Rows,
    share: Share,
    batch_size: int,
    extras: Collection[str],
    vocab_size: int,
    sizes: Sizes,
) -> Iterator[Block]:
    """Cuts a share into blocks of whole batches, or of rows if a batch passes one message."""
    id_dtype = id_type(vocab_size)
    token_bytes = id_dtype.itemsize + (table.loss_mask is not None)
    start, room = 0, sizes.first
    while start < len(share.rows):
        rows = share.rows[start : start + _MOST_ROWS]
        own = table.input_ids.lengths[rows] * token_bytes + ROW_BYTES
        ends = (own if table.packed is None else own + table.packed.lengths[rows]).cumsum()
        stop = _whole_batches(start, ends, room, batch_size, len(share.rows))
        if stop <= start:
            batch_end = min(start - start % batch_size + batch_size, len(share.rows))
            stop = min(start + max(1, int(ends.searchsorted(sizes.most, "right"))), batch_end)
        continues = stop % batch_size != 0 and stop < len(share.rows)
        tensors = _tensors(table, share.part(start, stop), extras, id_dtype)
        yield Block(stop - start, tensors, continues)
        start, room = stop, sizes.most


def columns_read(extras: Collection[str]) -> set[str]:
    """The columns that `gather` looks at, of those that a table may have."""
    return {"input_ids", "loss_mask", PACKED} | {"segments"}.intersection(extras)


def _whole_batches(start: int, ends: Indexes, room: int, batch_size: int, total: int) -> int:
    """The place in the share after the last whole batch that fits in `room` bytes."""
    stop = start + int(ends.searchsorted(room, "right"))
    return stop if stop == total else stop - stop % batch_size


def _tensors(
    table: Rows, share: Share, extras: Collection[str], id_dtype: np.dtype[Any]
) -> dict[str, Tensor]:
    rows = share.rows
    tensors = {"input_ids": _take(table.input_ids, rows, id_dtype)}
    if table.loss_mask is not None:
        tensors["loss_mask"] = _take(table.loss_mask, rows, table.loss_mask.values.dtype)
    if table.packed is not None:
        tensors[PACKED] = _take(table.packed, rows, table.packed.values.dtype)
    if "segments" in extras:
        tensors["segments"] = _take(table.segments, rows, table.segments.values.dtype)
    if "row_id" in extras:
        tensors["row_id"] = Tensor.of_scalars(rows)
    if "is_repeat" in extras:
        tensors["is_repeat"] = Tensor.of_scalars(np.arange(len(rows)) >= len(rows) - share.repeats)
    return tensors


def _take(column: Ragged, rows: Indexes, dtype: np.dtype[Any]) -> Tensor:
    """Joins these rows of a column. One run of neighbours in the right type is not copied."""
    starts, lengths = column.starts[rows], column.lengths[rows]
    ends = starts + lengths
    (breaks,) = (starts[1:] != ends[:-1]).nonzero()
    if not len(breaks):
        values = column.values[starts[0] : ends[-1]].astype(dtype, copy=False)
    else:
        runs = zip([starts[0], *starts[breaks + 1]], [*ends[breaks], ends[-1]], strict=True)
        values = np.concatenate(
            [column.values[start:end] for start, end in runs], dtype=dtype, casting="unsafe"
        )
    return Tensor(values, (-1,), lengths)
