"""Logs, which let a busy server store a put with one sync of the disk, where a new file takes two.

A server that has added several puts in a row appends the next ones to a log, which no other ever
writes to. A record there is a header, and then the bytes that the put's own file would have had.
The put still has to win its number, with a part that only names the log. If another server has
placed a part there first, the record is taken back and the log ends.

Such a part is not synced, so a power cut may leave a whole record without it. Whoever starts to
read the table, or wants that number, first copies the record into a file of its own.
"""

import contextlib
import functools
import os
import struct
import zlib
from typing import NamedTuple

from calibfeed.contract.errors import CalibfeedError
from calibfeed_server.store.live import parts
from calibfeed_server.store.live.parts import InLog, Read, part_name
from calibfeed_server.store.live.shelves import Draft, FolderShelf, create, write_durably

# For a larger put, a second sync is little beside its writing.
MOST_LOGGED_BYTES = 2 * 1024**2
# Starting a log takes four syncs, so servers that take turns at a table do better without.
PUTS_BEFORE_A_LOG = 4
# The parts of one log are links to one file, and some file systems allow only 1,024 of those.
MOST_RECORDS = 1000
# The length of the put's bytes, and the CRC-32 of its part's name, begun from that length.
_HEADER = struct.Struct("<II")


class _Span(NamedTuple):
    """Where the bytes of a logged put lie."""

    log: int  # A log is known by the number of its first put.
    start: int
    stop: int


class _Streak(NamedTuple):
    """The small puts that this server has just added, one after another."""

    length: int
    next_number: int


class Logs:
    """The logs of one live table. All calls block."""

    def __init__(self, shelf: FolderShelf, id: str) -> None:
        self._shelf, self._id = shelf, id
        self._records: dict[tuple[int, int], _Span] = {}  # All that were seen, by log and number.
        self._puts: dict[int, _Span] = {}  # Those that have won their numbers.
        self._newest = -1  # The log of the last of those.
        self._streak: _Streak | None = None

    def add(self, number: int, draft: Draft) -> bool:
        """Adds a put in a log or as a file. False if its number is taken, or its table gone."""
        streak, self._streak = self._streak, None  # Any failure ends it, and so the log.
        count = streak.length if streak and streak.next_number == number else 0
        if not count and self.recover(number):
            return False
        is_small = len(draft.data) <= MOST_LOGGED_BYTES
        if is_small and count >= PUTS_BEFORE_A_LOG:
            added = self._append(number, draft.data)
        else:
            added = draft.place(parts.file_name(number))
        if added and is_small:
            self._streak = _Streak(count + 1, number + 1)
        return added

    def _append(self, number: int, data: bytes) -> bool:
        before = self._puts.get(number - 1)
        log, end = (before.log, before.stop) if before else (number, 0)
        if number - log >= MOST_RECORDS:
            log, end = number, 0
        record = _HEADER.pack(len(data), self._stamp(number, len(data))) + data
        try:
            won = self._go_on(log, number, record) if end else self._begin(number, record)
        except OSError as error:
            self._take_back(log, number, end)
            if not isinstance(error, FileExistsError | FileNotFoundError):
                raise
            return False
        if won:
            self._won(number, _Span(log, end + _HEADER.size, end + len(record)))
        return won

    def _begin(self, number: int, record: bytes) -> bool:
        """Starts a log. Its first part is synced, so that the log is found after a power cut."""
        marker = parts.encode_marker(InLog(number))
        return create(self._shelf, self._log_name(number), record) and create(
            self._shelf, part_name(self._id, number), marker
        )

    def _go_on(self, log: int, number: int, record: bytes) -> bool:
        path = self._shelf.path
        write_durably(path(self._log_name(log)), record, os.O_APPEND)
        os.link(path(part_name(self._id, log)), path(part_name(self._id, number)))
        return True

    def _take_back(self, log: int, number: int, end: int) -> None:
        """Removes a record. A network mount can report an error for a link that it has made."""
        with contextlib.suppress(OSError, CalibfeedError):
            name = part_name(self._id, number)
            if parts.read_part(functools.partial(self._shelf.read, name), name) != InLog(log):
                os.truncate(self._shelf.path(self._log_name(log)), end)

    def note(self, number: int, marker: InLog) -> None:
        """Finds the record of a put whose part names a log."""
        if (span := self._find(marker.log, number)) is None:
            raise parts.damaged(self._log_name(marker.log))
        self._won(number, span)

    def _won(self, number: int, span: _Span) -> None:
        self._puts[number] = self._records[span.log, number] = span
        self._newest = max(self._newest, span.log)

    def place_of(self, number: int) -> tuple[Read, str] | None:
        """What reads a known put, and the name of its log. None if it is not in one."""
        span = self._puts.get(number)
        return span and (functools.partial(self._read, span), self._log_name(span.log))

    def recover(self, number: int) -> bool:
        """Gives the next number a part, if a log has a whole record for it. True if it has."""
        if not (span := self._find(self._newest, number) if self._newest >= 0 else None):
            return False
        if not parts.is_whole(data := self._read(span, None) or b""):
            return False
        create(self._shelf, part_name(self._id, number), data)
        return True

    def _find(self, log: int, number: int) -> _Span | None:
        if (log, number) not in self._records:
            before = self._records.get((log, number - 1))
            self._scan(log, *((number, before.stop) if before else (log, 0)))
        return self._records.get((log, number))

    def _scan(self, log: int, number: int, offset: int) -> None:
        """Notes the records from this one on, as far as their headers are whole."""
        path = self._shelf.path(self._log_name(log))
        with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
            while len(header := os.pread(file.fileno(), _HEADER.size, offset)) == _HEADER.size:
                length, stamp = _HEADER.unpack(header)
                if stamp != self._stamp(number, length):
                    return
                start, offset = offset + _HEADER.size, offset + _HEADER.size + length
                self._records[log, number] = _Span(log, start, offset)
                number += 1

    def _read(self, span: _Span, last: int | None) -> bytes | None:
        start = span.start if last is None else max(span.start, span.stop - last)
        path = self._shelf.path(self._log_name(span.log))
        with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
            data = os.pread(file.fileno(), span.stop - start, start)
            return data if len(data) == span.stop - start else None
        return None

    def _stamp(self, number: int, length: int) -> int:
        return zlib.crc32(part_name(self._id, number).encode(), length)

    def _log_name(self, log: int) -> str:
        return f"{part_name(self._id, log)}.log"
