"""Rows on their way from a table to a batch: unpadded, and in their narrow types."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Large enough that the work for each message is small beside its copying. Small enough that a
# stalled stream, which holds a few copies of one message, costs the server under 1 MiB.
MESSAGE_BYTES = 384 * 1024


def id_type(vocab_size: int) -> np.dtype[Any]:
    """The type in which a tokenizer's ids travel."""
    return np.dtype(np.uint16 if vocab_size <= 2**16 else np.int32)


@dataclass(frozen=True, slots=True)
class Tensor:
    """One value for each row of a block."""

    values: NDArray[Any]  # Flat.
    shape: tuple[int, ...]  # Of one row's value, with -1 for each size that varies by row.
    row_lengths: NDArray[np.int64]  # For each row in turn, the sizes that vary.

    @classmethod
    def of_scalars(cls, values: NDArray[Any]) -> "Tensor":
        return cls(np.ascontiguousarray(values), (), np.empty(0, np.int64))


@dataclass(frozen=True, slots=True)
class Block:
    """Whole batches; or, if it `continues`, rows of a batch that the next block goes on with."""

    rows: int
    tensors: dict[str, Tensor]
    continues: bool = False
