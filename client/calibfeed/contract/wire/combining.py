"""How the rows' tensors of one name become a batch's.

The server finds each rule by comparing what `combine` gives with the processor's own batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.wire.packed import Array, Empty, Packed

# A table's `tokens_name` if its model takes no tokens. Each row then holds one, which no batch has.
NO_TOKENS = "placeholder"


@dataclass(frozen=True)
class Rule:
    """Rows are joined along their first axis, and the other axes are padded to the largest.

    "concatenate": a row without the tensor adds nothing.
    "stack":       it adds one entry of padding.
    "tokens":      the tensor has a value for each token, and is padded on the tokens' side.
    "target":      the tensor holds tokens of its own, and is padded on that side too.
    """

    kind: str
    padding: float | None = None  # None if the processor was not seen to pad.
    text: float | None = None  # For "tokens": the value in a row without media.
    always: str | None = None  # For "tokens": its type, if a batch without media has it too.

    @property
    def of_tokens(self) -> bool:
        return self.kind in ("tokens", "target")


def combine(
    name: str,
    rule: Rule,
    rows: Sequence[Packed | None],
    lengths: Sequence[int],
    left: bool,
    empty: Empty = np.empty,
) -> Array | None:
    """Joins the rows' tensors into a batch's; None if no row has one. `lengths` count tokens."""
    present = [row for row in rows if row is not None]
    dtype = present[0].dtype if present else rule.always
    if dtype is None:
        return None
    if rule.kind == "tokens":
        texts = (np.full((1, length), rule.text or 0, dtype) for length in lengths)
        rows = [row or Packed.plain(text) for row, text in zip(rows, texts, strict=True)]
    elif rule.kind == "stack":
        nothing = Packed.plain(np.empty((1, *[0] * (len(present[0].shape) - 1)), dtype))
        rows = [row or nothing for row in rows]
    joined = [row for row in rows if row is not None]
    return _join(name, joined, rule.padding, left and rule.of_tokens, empty)


def _join(name: str, rows: list[Packed], padding: float | None, left: bool, empty: Empty) -> Array:
    if len(rows) == 1:
        return rows[0].expand(empty)
    shapes = {row.shape[1:] for row in rows}
    if len(shapes) > 1 and (padding is None or len(set(map(len, shapes))) > 1):
        raise InvalidRequest(
            f"The rows of a batch have {name} in the shapes {[row.shape for row in rows]}, and "
            "the processor was not seen to pad it. Use batch_size=1."
        )
    largest = tuple(map(max, zip(*shapes, strict=True)))
    batch = empty((sum(row.shape[0] for row in rows), *largest), rows[0].dtype)
    end = 0
    for row in rows:
        start, end = end, end + row.shape[0]
        cells = batch[start:end]
        for axis, size in enumerate(row.shape[1:], 1):
            parts = np.split(cells, [cells.shape[axis] - size if left else size], axis)
            cells, spare = parts[::-1] if left else parts
            if spare.size:
                spare.fill(padding)
        row.expand_into(cells)
    return batch
