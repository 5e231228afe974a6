"""Many rows of a table as a few arrays, with no Python object for a row or a token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calibfeed.contract.wire.packed import PACKED

Counts = NDArray[np.int64]
Values = NDArray[Any]

# From this mean length on, joining slices is faster than indexing each value.
_LONG_SPAN = 128


def gathered(values: Values, starts: Counts, lengths: Counts) -> Values:
    """These spans of `values`, one after another. If they adjoin, it is a view."""
    if not lengths.all():
        starts, lengths = starts[lengths > 0], lengths[lengths > 0]
    ends = starts + lengths
    if not len(gaps := np.flatnonzero(starts[1:] != ends[:-1])):
        return values[starts[0] : ends[-1]] if len(starts) else values[:0]
    if (total := int(lengths.sum())) < _LONG_SPAN * len(gaps):
        places: Counts = np.repeat(ends - np.cumsum(lengths), lengths) + np.arange(total)
        return values.take(places)
    lows, highs = [starts[0], *starts[gaps + 1].tolist()], [*ends[gaps].tolist(), ends[-1]]
    return np.concatenate([values[low:high] for low, high in zip(lows, highs, strict=True)])


def concatenated(arrays: Sequence[Values]) -> Values:
    """The arrays one after another. A single one is not copied."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


class Lists(NamedTuple):
    """A column with a list in each row."""

    values: Values  # All lists, one after another.
    lengths: Counts

    @classmethod
    def of(cls, rows: Sequence[Any], dtype: type[np.generic]) -> "Lists":
        """A row that is None is empty. A single one is not copied."""
        arrays = [np.ascontiguousarray(() if row is None else row, dtype) for row in rows]
        lengths = np.array(list(map(len, arrays)), np.int64)
        return cls(concatenated(arrays or [np.empty(0, dtype)]), lengths)

    @classmethod
    def joined(cls, parts: Sequence["Lists"]) -> "Lists":
        values, lengths = zip(*parts, strict=True)
        return cls(concatenated(values), concatenated(lengths))

    @property
    def starts(self) -> Counts:
        return np.cumsum(self.lengths) - self.lengths

    def take(self, rows: slice | Values) -> "Lists":
        lengths = self.lengths[rows]
        return Lists(gathered(self.values, self.starts[rows], lengths), lengths)

    def split(self) -> list[Values]:
        """A view of each row's list."""
        ends = np.cumsum(self.lengths).tolist()
        return [self.values[low:high] for low, high in zip([0, *ends], ends, strict=False)]


@dataclass(frozen=True)
class RowBlock:
    """Rows that follow one another in a table."""

    lists: dict[str, Lists]  # Each of the table's columns but `source`, by its name.
    source: NDArray[np.int32]

    @classmethod
    def joined(cls, blocks: Sequence["RowBlock"]) -> "RowBlock":
        names = blocks[0].lists
        lists = {name: Lists.joined([block.lists[name] for block in blocks]) for name in names}
        return cls(lists, concatenated([block.source for block in blocks]))

    def __len__(self) -> int:
        return len(self.source)

    @property
    def sizes(self) -> Counts:
        """The bytes of each row's tokens and tensors."""
        tensors = self.lists[PACKED].lengths if PACKED in self.lists else 0
        return self.lists["input_ids"].lengths * 4 + tensors

    def take(self, rows: slice | Values) -> "RowBlock":
        lists = {name: column.take(rows) for name, column in self.lists.items()}
        return RowBlock(lists, self.source[rows])
