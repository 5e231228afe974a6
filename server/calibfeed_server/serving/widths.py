"""Whether all rows of a table fit the width that a loader pads them to."""

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.wire.packed import decode_row
from calibfeed_server.store.table import Rows


def check_width(table: Rows, most: int, *, has_targets: bool) -> None:
    """Raises if any row, of whichever share, has more than `most` tokens or labels."""
    row = int(table.input_ids.lengths.argmax())
    _check(row, int(table.input_ids.lengths[row]), "tokens", most)
    if has_targets and table.packed is not None:
        # A row of fewer bytes cannot hold too many labels, of 8 bytes each.
        for row in (table.packed.lengths > 8 * most).nonzero()[0].tolist():
            _check(row, decode_row(table.packed[row])["labels"].shape[1], "labels", most)


def too_wide_while_live(most: int) -> InvalidRequest:
    return InvalidRequest(
        f"A live table may yet get a row that is longer than pad_to={most}. Pass its seq_len."
    )


def _check(row: int, length: int, what: str, most: int) -> None:
    if length > most:
        raise InvalidRequest(
            f"Row {row} has {length:,} {what}, and pad_to={most} never cuts. Raise pad_to, or "
            f"prepare the table with seq_len={most}."
        )
