"""Records that already hold `input_ids`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from calibfeed.contract.plurals import counted
from calibfeed_server.pipeline.items import BadRecord, Mask, Tokens
from calibfeed_server.pipeline.records.columns import Columns, parsed
from calibfeed_server.pipeline.records.forms.base import Found, Survey
from calibfeed_server.sources.vocabulary import TOKENS

IGNORED_LABEL = -100
MASKS = ("loss_mask", "assistant_masks")


def read(columns: Columns, survey: Survey) -> Found | None:
    """Gives the row without its padding."""
    if columns.filled([TOKENS]) is None:
        return None
    if (ids := _column(columns, TOKENS)) is None or not len(ids):
        return "tokens", Tokens(np.empty(0, np.int32))
    attended = _flags(columns, "attention_mask", len(ids))
    real = slice(None) if attended is None else attended.astype(bool)
    mask = _loss_mask(columns, len(ids))[real] if survey.masked else None
    positions = _column(columns, "position_ids", len(ids))
    ids = ids[real]
    if len(strangers := ids[(ids < 0) | (ids >= survey.vocab_size)]):
        raise BadRecord(
            f"token id {strangers[0]} is outside the tokenizer's vocabulary of "
            f"{survey.vocab_size:,}; pass the tokenizer that made these ids"
        )
    restarts = [] if positions is None else (np.flatnonzero(positions[real][1:] == 0) + 1).tolist()
    return "tokens", Tokens(ids.astype(np.int32), mask, tuple(restarts))


def _loss_mask(columns: Columns, length: int) -> Mask:
    for name in MASKS:
        if (mask := _flags(columns, name, length)) is not None:
            return mask
    if (labels := _column(columns, "labels", length)) is not None:
        return np.array(labels != IGNORED_LABEL, np.uint8)
    raise BadRecord("loss_mask='assistant' needs a 'loss_mask' or 'labels' column with 'input_ids'")


def _flags(columns: Columns, name: str, length: int) -> Mask | None:
    values = _column(columns, name, length, kinds="iub")
    if values is not None and ((values != 0) & (values != 1)).any():
        raise BadRecord(f"{name!r} must hold only 0 and 1")
    return None if values is None else values.astype(np.uint8)


def _column(
    columns: Columns, name: str, length: int | None = None, kinds: str = "iu"
) -> NDArray[Any] | None:
    value = parsed(columns.take(columns.first([name])), repr(name))
    if value is None:
        return None
    problem = BadRecord(f"{name!r} must be a list of whole numbers")
    if not isinstance(value, (list, np.ndarray)) or _holds_text(value):
        raise problem
    try:
        values = np.asarray(value)
    except (ValueError, OverflowError):
        raise problem from None
    if values.ndim == 2 and len(values) == 1:  # As `return_tensors="pt"` leaves one row.
        values = values[0]
    if values.ndim != 1 or (len(values) and values.dtype.kind not in kinds):
        raise problem
    if length is not None and len(values) != length:
        has = counted(len(values), "value")
        raise BadRecord(f"{name!r} has {has}, but 'input_ids' has {length}")
    return values


def _holds_text(value: Any) -> bool:
    """numpy would make every item as wide as the longest string."""
    if isinstance(value, np.ndarray):
        return False
    kinds = set(map(type, value))
    if list in kinds:
        return len(value) > 1 or _holds_text(value[0])
    return str in kinds or bytes in kinds
