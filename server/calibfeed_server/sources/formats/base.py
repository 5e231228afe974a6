"""The protocol of a file format: what it declares, and what its reader is given and offers."""

import abc
import errno
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from calibfeed.contract.recipe import Source
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.sources.formats.writing import Export
from calibfeed_server.sources.media import MediaFolder
from calibfeed_server.sources.notes import Notes
from calibfeed_server.sources.records import Record
from calibfeed_server.sources.shard import Shard
from calibfeed_server.sources.vocabulary import fold


class BadRecord(Exception):
    """One record cannot be read, but those after it can."""


def is_system_fault(error: Exception) -> bool:
    """Whether the machine failed, as with a full disk. Libraries raise OSError for bad data too."""
    return isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)


class Spool:
    """A scratch file that all readers of a source append to, to keep memory level."""

    def __init__(self, file: BinaryIO) -> None:
        self.size = 0
        self._file = file

    def append(self, data: bytes) -> None:
        self._file.write(data)
        self.size += len(data)

    def read(self, start: int, size: int) -> bytes:
        self._file.flush()
        return os.pread(self._file.fileno(), size, start)


@dataclass(frozen=True)
class Reading:
    """What all readers of one source share."""

    source: Source
    any_keys_are_ids: bool  # See `ReadingRules`.
    settings: Settings
    scratch: Path
    content: Spool  # Picked rows, and text that was decompressed, converted or downloaded.
    index: Spool  # Where each record lies.
    notes: Notes
    media: MediaFolder | None = None  # If a processor takes the records.

    def note(self, text: str) -> None:
        """Adds a sentence to the source's part of the report."""
        self.notes.add(text)

    def named_columns(self) -> set[str]:
        """Every column that the source's options could mean, folded, if they name its words."""
        words = self.source.text or self.source.messages or ()
        paths = [words] if isinstance(words, str) else list(words)
        paths += [self.source.tools] if paths and self.source.tools else []
        paths += [path for path, _, _ in self.source.filters or ()] if paths else []
        names = [*paths, *re.findall(r"\{([^{}]*)\}", self.source.text or "")]
        return {fold(name) for name in (*names, *(name.split(".")[0] for name in names))} - {""}


@dataclass
class Reader(abc.ABC):
    """The records of one file, in sequence or by index."""

    number: int  # The file's place in its source, which is each record's `file`.
    shard: Shard
    reading: Reading

    @abc.abstractmethod
    def sequence(self, start: int, stop: int | None) -> Iterator[Record]:
        """The records from `start` up to `stop`, read no further than they are consumed."""

    @abc.abstractmethod
    def count(self, enough: int | None = None) -> int:
        """How many records there are. It may stop counting once it has `enough`."""

    @abc.abstractmethod
    def pick(self, indexes: Sequence[int]) -> Callable[[int], Record]:
        """A function that gives any of these records. `indexes` ascend, and have been counted."""

    def entry_points(self) -> list[int]:
        """The records from which a sequence can start without reading those before."""
        return [0]


Opener = Callable[[int, Shard, Reading], Reader]


@dataclass(frozen=True)
class FileFormat:
    """How a format is read and written. Most readers are a `SpanReader` or a `ColumnarReader`."""

    reader: Opener | None = None
    writers: tuple[Callable[[Export], Iterator[bytes]], ...] = ()  # One for each file written.
    magic: tuple[bytes, ...] = ()  # A file that starts so has this format, whatever its name.
    options: tuple[str, ...] = ()  # Options of `Source` that formats without them refuse.
    read_from_end: bool = False  # If so, a remote file's start is not fetched to check it.
