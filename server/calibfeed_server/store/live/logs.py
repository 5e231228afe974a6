"""Logs, which let a busy server store a put with one sync of the disk, where a new file takes two.

A server that has added several puts in a row appends the next ones to a log, which no other ever
writes to. An entry there is a header, the bytes that the put's own file would have had, and zeros
up to the next multiple of 4,096 bytes.

The put still has to win its number, with a marker: a part that only names the log. Each marker is
a hard link to the log's `.open` file. Another server that wants to add a put removes that file,
which ends the log. An entry that gets no marker is taken back.

Markers are not synced, so a power cut may leave a whole entry without one. Whoever starts to read
the table, or wants that number, first copies the entry into a part of its own.
"""

import contextlib
import errno
import functools
import os
import struct
import zlib
from typing import NamedTuple

from calibfeed.contract.errors import CalibfeedError
from calibfeed_server.store.live import parts
from calibfeed_server.store.live.durable_writes import BlockWriter, padded, write_durably
from calibfeed_server.store.live.parts import InLog, Read, part_name
from calibfeed_server.store.live.shelves import Draft, FolderShelf, create
from calibfeed_server.store.scratch import sync

# For a larger put, a second sync is little beside its writing.
MOST_LOGGED_BYTES = 2 * 1024**2
# Starting a log takes four syncs, so servers that take turns at a table do better without.
PUTS_BEFORE_A_LOG = 4
# The markers of one log are links to one file, and some file systems allow only 1,024 of those.
MOST_ENTRIES = 1000
# The length of the put's bytes, and the CRC-32 of its part's name, begun from that length.
_HEADER = struct.Struct("<II")
# Another server has taken the number, ended the log or removed it. For a file that is open, a
# network mount says the last with ESTALE.
_OVERTAKEN = (errno.EEXIST, errno.ENOENT, errno.ESTALE)
# After another error, such as a network mount's time-out, a marker may yet appear.
_SURE_FAILURES = (*_OVERTAKEN, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMLINK)


class _Span(NamedTuple):
    """Where the bytes of a logged put lie."""

    log: int  # A log is known by the number of its first put.
    start: int
    stop: int


class _Streak(NamedTuple):
    """The small puts that this server has just added, one after another."""

    length: int
    next_number: int


_NO_STREAK = _Streak(0, 0)


class Logs:
    """The logs of one live table. All calls block."""

    def __init__(self, shelf: FolderShelf, id: str) -> None:
        self._shelf, self._id = shelf, id
        self._entries: dict[tuple[int, int], _Span] = {}  # All that were seen, by log and number.
        self._puts: dict[int, _Span] = {}  # Those that have won their numbers.
        self._newest: int | None = None  # The log of the last of those.
        self._scanned: dict[int, tuple[int, int]] = {}  # By log: the next number, and its offset.
        self._streak = _NO_STREAK
        self._writer: BlockWriter | None = None

    def would_log(self, draft: Draft) -> bool:
        """Whether this part, if it came next, would go into a log."""
        return self._streak.length >= PUTS_BEFORE_A_LOG and len(draft.data) <= MOST_LOGGED_BYTES

    def add(self, number: int, draft: Draft) -> bool:
        """Adds a put in a log or as a file. False if its number is taken, or its table gone."""
        if not (self._streak.length and self._streak.next_number == number):
            self._streak = _NO_STREAK
            self._end_newest()
            if self.recover(number):
                return False
        streak = _NO_STREAK  # Any failure ends the streak, and so the log.
        try:
            if self.would_log(draft):
                added = self._append(number, draft.data)
            else:
                added = draft.place(parts.file_name(number))
            if added and len(draft.data) <= MOST_LOGGED_BYTES:
                streak = _Streak(self._streak.length + 1, number + 1)
            return added
        finally:
            self._streak = streak

    def close_file(self) -> None:
        """Closes the file of this server's log. The log goes on: the next put opens it again."""
        writer, self._writer = self._writer, None
        if writer:
            writer.close()

    def _end_newest(self) -> None:
        """Ends the newest log. A server that logs without a pause would else win every number."""
        if self._newest is not None:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._open_path(self._newest))

    def _append(self, number: int, data: bytes) -> bool:
        """Adds a put to this server's log, or starts one with it. False if it lost its number."""
        before = self._puts.get(number - 1)
        log, end = (before.log, padded(before.stop)) if before else (number, 0)
        if number - log >= MOST_ENTRIES:
            log, end = number, 0
        header = _HEADER.pack(len(data), self._stamp(number, len(data)))
        try:
            if end:
                self._extend(log, number, header, data, end)
            elif not self._begin(number, header + data):
                return False
        except OSError as error:
            if error.errno in _SURE_FAILURES:
                self._take_back(log, number, end)
            if error.errno not in _OVERTAKEN:
                raise
            return False
        start = end + _HEADER.size
        self._remember_put(number, _Span(log, start, start + len(data)))
        return True

    def _begin(self, number: int, entry: bytes) -> bool:
        """Starts a log. Its first marker is synced, so that the log is found after a power cut."""
        name, marker = part_name(self._id, number), parts.encode_marker(InLog(number))
        if not create(self._shelf, self._log_name(number), entry.ljust(padded(len(entry)), b"\0")):
            return False
        write_durably(self._open_path(number), marker, os.O_CREAT | os.O_EXCL)
        os.link(self._open_path(number), self._shelf.path(name))
        self._shelf.settle(name.rpartition("/")[0])
        return True

    def _extend(self, log: int, number: int, header: bytes, data: bytes, end: int) -> None:
        """Writes an entry at a log's end, and links its marker."""
        path = self._shelf.path(self._log_name(log))
        if self._writer is None or self._writer.path != path:
            self.close_file()
            self._writer = BlockWriter(path)
        self._writer.write(header, data, end)
        os.link(self._open_path(log), self._shelf.path(part_name(self._id, number)))

    def _take_back(self, log: int, number: int, end: int) -> None:
        """Removes an entry. A network mount can report an error for a link that it has made."""
        with contextlib.suppress(OSError, CalibfeedError):
            name = part_name(self._id, number)
            if parts.read_part(functools.partial(self._shelf.read, name), name) != InLog(log):
                os.truncate(path := self._shelf.path(self._log_name(log)), end)
                sync(path)

    def note(self, number: int, marker: InLog) -> None:
        """Finds the entry of a put whose part names a log."""
        if (span := self._find(marker.log, number)) is None:
            raise parts.damaged(self._log_name(marker.log))
        self._remember_put(number, span)

    def _remember_put(self, number: int, span: _Span) -> None:
        self._puts[number] = self._entries[span.log, number] = span
        self._newest = max(self._newest or 0, span.log)

    def place_of(self, number: int) -> tuple[Read, str] | None:
        """What reads a known put, and the name of its log. None if it is not in one."""
        span = self._puts.get(number)
        return span and (functools.partial(self._read, span), self._log_name(span.log))

    def recover(self, number: int) -> bool:
        """Copies a whole entry that lacks its marker. True if a log shows the number as taken."""
        if self._newest is None or not (span := self._find(self._newest, number)):
            return False
        if self._shelf.has(name := part_name(self._id, number)):
            return True
        if not parts.is_whole(data := self._read(span, None) or b""):
            return False
        create(self._shelf, name, data)
        return True

    def _find(self, log: int, number: int) -> _Span | None:
        if (log, number) not in self._entries:
            self._scan(log, *self._scanned.get(log, (log, 0)))
        return self._entries.get((log, number))

    def _scan(self, log: int, number: int, offset: int) -> None:
        """Notes the entries from this one on, as far as their headers are whole."""
        path = self._shelf.path(self._log_name(log))
        with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
            while len(header := os.pread(file.fileno(), _HEADER.size, offset)) == _HEADER.size:
                length, stamp = _HEADER.unpack(header)
                if stamp != self._stamp(number, length):
                    return
                start = offset + _HEADER.size
                self._entries[log, number] = _Span(log, start, start + length)
                number, offset = number + 1, padded(start + length)
                self._scanned[log] = number, offset

    def _read(self, span: _Span, last: int | None) -> bytes | None:
        start = span.start if last is None else max(span.start, span.stop - last)
        path = self._shelf.path(self._log_name(span.log))
        with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
            data = os.pread(file.fileno(), span.stop - start, start)
            return data if len(data) == span.stop - start else None
        return None

    def _stamp(self, number: int, length: int) -> int:
        return zlib.crc32(part_name(self._id, number).encode(), length)

    def _open_path(self, log: int) -> str:
        return self._shelf.path(f"{part_name(self._id, log)}.open")

    def _log_name(self, log: int) -> str:
        return f"{part_name(self._id, log)}.log"
