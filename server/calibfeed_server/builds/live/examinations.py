"""Which puts of bare ids must go through a worker, so that their table gets its findings."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from calibfeed.contract.wire.puts import TOKEN_TYPE, BareRows
from calibfeed_server.store.live.table import LiveTable

# Every put of a table is examined until workers have got so many of its rows, or so many bytes.
EXAMINED_ROWS = 256
EXAMINED_BYTES = 512 * 1024


class _Examination(NamedTuple):
    table: LiveTable
    key: str
    rows: int
    size: int


class Examinations:
    """The puts that this server has given to workers only for their findings.

    They count before they are stored, or all writers that start together would wait for workers.
    If one is never stored, a later put is examined in its place.
    """

    def __init__(self) -> None:
        self._under_way: list[_Examination] = []

    def is_needed(self, table: LiveTable, key: str) -> bool:
        """Whether the put of this key must be examined."""
        rows, size = table.examined_rows, table.examined_size
        if _is_enough(rows, size):
            return False
        others = {each.key: each for each in self._under_way if each.table is table}
        if key in others:  # Stored first, this try would have the examined one dropped as a repeat.
            return True
        for each in others.values():
            if each.key not in table.numbers:  # Otherwise the table has counted it.
                rows, size = rows + each.rows, size + each.size
        return not _is_enough(rows, size)

    @contextlib.contextmanager
    def under_way(self, table: LiveTable, key: str, rows: BareRows) -> Iterator[None]:
        """Counts a put as examined while the block lasts. It must have passed `is_kept_whole`."""
        own = _Examination(table, key, len(rows.lengths), len(rows.ids) * TOKEN_TYPE.itemsize)
        self._under_way.append(own)
        try:
            yield
        finally:
            self._under_way.remove(own)


def _is_enough(rows: int, size: int) -> bool:
    return rows >= EXAMINED_ROWS or size >= EXAMINED_BYTES
