"""The file of one put: an Arrow table, its records' hashes, and the put's description.

A put of bare ids that needed no shaping has its rows' lengths as uint32 and then its ids instead.
The description is JSON. After it come its length and CRC-32 as little-endian 32-bit numbers, and
8 bytes that end in the format version. So a table's history is read from its files' ends alone.

A put that lies in a log has a marker for its part: no body, and a description that names the log.
"""

import contextlib
import json
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
from zlib_ng import zlib_ng

from calibfeed.contract.errors import CalibfeedError, InvalidRequest

FORMAT_VERSION = 1
# That of markers, which stops a server that knows no logs. No file has a newer one.
MARKER_VERSION = 2

_MARK = b"cf part"
_TAIL = struct.Struct("<II7sB")
_USUAL_DESCRIPTION_BYTES = 16 * 1024
_JOINED_ROW_BYTES = 96  # Beside its tokens: its hashes, and the other columns.

# Gives a part's bytes, or so many of the last ones. It gives None if they are not there.
Read = Callable[[int | None], bytes | None]
# The bytes of a part before its description, in pieces, so that they are copied together only once.
Body = Sequence[bytes | memoryview]


@dataclass(frozen=True)
class Put:
    """What a table remembers of one put. One without a key marks the table's end."""

    key: str | None
    time: float
    report: dict[str, Any] = field(default_factory=dict)
    model: dict[str, Any] = field(default_factory=dict)  # What media add to the table's own.
    engine: str = ""
    digests: list[str] = field(default_factory=list)  # With `dedupe`, those of its samples.
    table_bytes: int = 0
    hash_bytes: int = 0
    checksum: int = 0  # The CRC-32 of the table and the hashes.
    bare_type: str = ""  # NumPy's name for the type of bare ids.

    @property
    def joined_size(self) -> int:
        """At least as many bytes as the put will take in the sealed table."""
        if not self.bare_type:
            return self.size
        return int(4 * self.report["tokens"] + _JOINED_ROW_BYTES * self.report["rows"])

    @property
    def size(self) -> int:
        return self.table_bytes + self.hash_bytes

    def as_json(self, fields: dict[str, Any]) -> bytes:
        """Encodes `fields`, which are this put's description or its report.

        msgspec is several times as fast as `json`, but refuses a lone surrogate. A worker's report
        may quote one from a record, and the report of bare ids quotes nothing.
        """
        return msgspec.json.encode(fields) if self.bare_type else json.dumps(fields).encode()


@dataclass(frozen=True)
class InLog:
    """The description in a marker, which is the part of a put that lies in a log."""

    log: int  # The number of that log's first put.


def checksum_of(*pieces: bytes | memoryview) -> int:
    """The CRC-32 of the pieces in a row. Python's own zlib may take several times as long."""
    checksum = 0
    for piece in pieces:
        checksum = zlib_ng.crc32(piece, checksum)
    return checksum


def file_name(number: int) -> str:
    return f"{number:012}"


def part_name(id: str, number: int) -> str:
    return f"parts/{id}/{file_name(number)}"


def encode_part(put: Put, *body: bytes | memoryview) -> bytes:
    return _encode(body, put.as_json(vars(put)), FORMAT_VERSION)


def encode_marker(marker: InLog) -> bytes:
    return _encode([], json.dumps(vars(marker)).encode(), MARKER_VERSION)


def _encode(body: Body, described: bytes, version: int) -> bytes:
    tail = _TAIL.pack(len(described), checksum_of(described), _MARK, version)
    return b"".join([*body, described, tail])


def read_part(read: Read, name: str, last: int = _USUAL_DESCRIPTION_BYTES) -> Put | InLog | None:
    """The description of a part, or None if there is no such part."""
    if (data := read(last)) is None:
        return None
    length, checksum, mark, version = _TAIL.unpack(data[-_TAIL.size :].rjust(_TAIL.size))
    if mark != _MARK:
        raise damaged(name)
    refuse_newer(version, name, MARKER_VERSION)
    if (needed := length + _TAIL.size) > len(data) == last:
        return read_part(read, name, needed)
    if checksum_of(described := data[-needed : -_TAIL.size]) != checksum:
        raise damaged(name)
    kind = InLog if version == MARKER_VERSION else Put
    return kind(**json.loads(described))


def read_body(read: Read, put: Put) -> memoryview | None:
    """A part's table and hashes, or None if it is missing or does not match its description."""
    body = memoryview(read(None) or b"")[: put.size]
    return body if len(body) == put.size and checksum_of(body) == put.checksum else None


def is_whole(data: bytes) -> bool:
    """Whether these are all the bytes of a put, undamaged."""
    with contextlib.suppress(CalibfeedError):
        put = read_part(lambda _: data, "")
        return isinstance(put, Put) and read_body(lambda _: data, put) is not None
    return False


def refuse_newer(version: int, name: str, newest: int = FORMAT_VERSION) -> None:
    if version > newest:
        raise InvalidRequest(
            f"live/{name} has format version {version}, and this calibfeed reads up to "
            f"{newest}. Upgrade the server."
        )


def damaged(name: str) -> CalibfeedError:
    return CalibfeedError(
        f"live/{name} in the server's cache or store is missing or damaged, and a live table "
        "cannot be built again. Restore that file from a backup, or `calibfeed rm` the table."
    )
