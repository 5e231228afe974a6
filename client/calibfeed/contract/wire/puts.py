"""The records of a put as bytes: JSON lines, with their columns of tokens apart as int32."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calibfeed.contract.errors import InvalidRequest

TOKEN_TYPE = np.dtype("<i4")
TOKEN_COLUMNS = (
    *("input_ids", "attention_mask", "position_ids"),
    *("loss_mask", "assistant_masks", "labels"),
)
_NARROW_TYPE = np.dtype("<u2")


class BareRows(NamedTuple):
    """Records that have only `input_ids`."""

    ids: NDArray[Any]  # All rows, one after another.
    lengths: list[int]

    @classmethod
    def narrowed(cls, ids: NDArray[Any], lengths: list[int]) -> "BareRows | None":
        """The rows in the narrowest type of the wire, or None if they fit neither."""
        bits = int(np.bitwise_or.reduce(ids, None))  # One pass, where the least and most take two.
        if not 0 <= bits < 2**31:
            return None
        kind = _NARROW_TYPE if bits < 2**16 else TOKEN_TYPE
        return cls(np.ascontiguousarray(ids, kind).reshape(-1), lengths)

    @classmethod
    def received(cls, tokens: memoryview, lengths: Sequence[int], narrow: bool) -> "BareRows":
        kind, counts = _NARROW_TYPE if narrow else TOKEN_TYPE, list(lengths)
        if sum(counts) * kind.itemsize != len(tokens):
            raise malformed("its row_lengths do not add up to its tokens")
        return cls(np.frombuffer(tokens, kind), counts)

    @property
    def narrow(self) -> bool:
        return self.ids.dtype == _NARROW_TYPE

    def records(self) -> list[dict[str, Any]]:
        rows = np.split(self.ids.astype(TOKEN_TYPE), np.cumsum(self.lengths)[:-1])
        return [{"input_ids": row} for row in rows]


def as_array(value: Any) -> Any:
    """A torch tensor as a NumPy array, and anything else as it is."""
    return value.detach().cpu().numpy() if hasattr(value, "detach") else value


def split_tokens(record: Any) -> tuple[Any, dict[str, NDArray[Any]]]:
    """A record without its columns of tokens, and those as int32. Odd values stay in the record."""
    if not isinstance(record, Mapping) or "input_ids" not in record:
        return record, {}
    found = ((name, _whole_numbers(record.get(name))) for name in TOKEN_COLUMNS)
    arrays = {name: values for name, values in found if values is not None}
    return {name: value for name, value in record.items() if name not in arrays}, arrays


def _whole_numbers(value: Any) -> NDArray[Any] | None:
    value = as_array(value)
    if isinstance(value, list) and set(map(type, value)) == {int}:
        value = np.array(value)
    if not (isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu"):
        return None
    narrow = value.astype(TOKEN_TYPE, copy=False)
    return narrow if narrow is value or (narrow == value).all() else None


def join_tokens(lines: Iterator[Any], tokens: bytes) -> Iterator[Any]:
    """The records of parsed lines, each with its columns of tokens as arrays."""
    values, end = np.frombuffer(tokens, TOKEN_TYPE, len(tokens) // TOKEN_TYPE.itemsize), 0
    for line in lines:
        match line:
            case [dict(record), dict(lengths)]:
                for name, length in lengths.items():
                    if type(length) is not int or not 0 <= length <= len(values) - end:
                        raise malformed(f"{name!r:.80} has more values than were sent")
                    record[name] = values[end : (end := end + length)]
                yield record
            case _:
                raise malformed("a line is not [RECORD, {COLUMN: LENGTH}]")
    if end * TOKEN_TYPE.itemsize != len(tokens):
        raise malformed("some of its tokens belong to no record")


def malformed(reason: str) -> InvalidRequest:
    return InvalidRequest(f"This is not a put as live.proto describes it: {reason}.")
