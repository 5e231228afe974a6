"""Works on many rows of Arrow data at once, without making Python's values of them."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from calibfeed_server.sources.records import Positions
from calibfeed_server.store.row_blocks import Lists

# `take` imports pyarrow.compute, which costs a small build more than joining so many slices does.
_FEW_SLICES = 64


def is_movable(kind: Any) -> bool:
    """Whether some rows of this type can be copied without the rest, as a dictionary's cannot."""
    types = pa.types
    if _is_list(kind) or types.is_struct(kind) or types.is_fixed_size_list(kind):
        return all(is_movable(kind.field(at).type) for at in range(kind.num_fields))
    return bool(
        _is_bytes(kind) or types.is_null(kind) or types.is_primitive(kind) or types.is_decimal(kind)
    )


def rows_at(batch: Any, places: Positions) -> Any:
    """A copy of these rows of a batch, in this order."""
    breaks = np.flatnonzero(np.diff(places) != 1) + 1
    if len(breaks) >= _FEW_SLICES:
        buffer = pa.py_buffer(np.ascontiguousarray(places, np.int64))
        return batch.take(pa.Array.from_buffers(pa.int64(), len(places), [None, buffer]))
    edges = [0, *breaks.tolist(), len(places)]
    slices = zip(places[edges[:-1]].tolist(), np.diff(edges).tolist(), strict=True)
    return pa.concat_batches([batch.slice(start, count) for start, count in slices])


def row_sizes(batch: Any) -> Positions:
    """About how many bytes each row has. The columns are movable, and their offsets are sound."""
    edges = np.arange(batch.num_rows + 1)
    return np.diff(sum((_bytes_before(column, edges) for column in batch.columns), edges * 0))


def _bytes_before(array: Any, edges: Positions) -> Positions:
    """For each edge, the bytes of the items before it, give or take one constant."""
    kind = array.type
    if not len(array) or pa.types.is_null(kind):
        return edges * 0
    if pa.types.is_struct(kind):
        fields = map(array.field, range(kind.num_fields))
        return sum((_bytes_before(field, edges) for field in fields), edges * 0)
    if pa.types.is_fixed_size_list(kind):
        return _bytes_before(array.values, (edges + array.offset) * kind.list_size)
    if not (_is_list(kind) or _is_bytes(kind)):
        return edges * max(int(kind.bit_width) // 8, 1)
    inner = _offsets(array)[edges].astype(np.int64)
    return _bytes_before(array.values, inner) if _is_list(kind) else inner


def number_lists(batch: Any) -> dict[str, Lists] | None:
    """The batch's columns, if all are lists of whole numbers without a null."""
    columns = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        is_fixed = pa.types.is_fixed_size_list(column.type)
        if not (is_fixed or _is_list(column.type)) or name in columns or column.null_count:
            return None
        values = column.values
        if not pa.types.is_integer(values.type) or values.null_count or not len(values):
            return None
        edges = np.arange(len(column) + 1) + column.offset
        offsets = edges * column.type.list_size if is_fixed else _offsets(column)
        numbers = _numbers(values, np.dtype(str(values.type)), len(values))
        columns[name] = Lists(numbers[offsets[0] : offsets[-1]], np.diff(offsets).astype(np.int64))
    return columns


def _offsets(array: Any) -> Positions:
    types, kind = pa.types, array.type
    large = types.is_large_list(kind) or types.is_large_string(kind) or types.is_large_binary(kind)
    return _numbers(array, np.dtype(np.int64 if large else np.int32), len(array) + 1)


def _numbers(array: Any, dtype: np.dtype[Any], count: int) -> NDArray[Any]:
    """A view of an array's own buffer. `to_numpy` would import pandas, which is slow to load."""
    return np.frombuffer(array.buffers()[1], dtype, count, array.offset * dtype.itemsize)


def _is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind))


def _is_bytes(kind: Any) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
