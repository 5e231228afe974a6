"""The protocol of a file format: what it declares, and what its reader is given and offers."""

import abc
import contextlib
import errno
import functools
import mmap
import os
import re
import tempfile
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from calibfeed.contract.recipe import PARTNERS, Source
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.sources.formats.export_labels import Vocabulary
from calibfeed_server.sources.formats.writing import Export
from calibfeed_server.sources.media import MediaFolder
from calibfeed_server.sources.notes import Notes
from calibfeed_server.sources.records import Pick, Positions, Run
from calibfeed_server.sources.shard import Shard
from calibfeed_server.sources.vocabulary import fold


class BadRecord(Exception):
    """One record cannot be read, but those after it can."""


def is_system_fault(error: Exception) -> bool:
    """Whether the machine failed, as with a full disk. Libraries raise OSError for bad data too."""
    return isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)


class Spool:
    """A scratch file that all readers of a source append to, to keep memory level."""

    def __init__(self, folder: Path) -> None:
        self.size = 0
        self._folder = folder
        self._mapping: mmap.mmap | None = None

    @functools.cached_property
    def _file(self) -> BinaryIO:
        return tempfile.TemporaryFile(dir=self._folder)

    def append(self, data: bytes) -> None:
        self._file.write(data)
        self.size += len(data)

    def read(self, start: int, size: int) -> bytes:
        self._file.flush()
        return os.pread(self._file.fileno(), size, start)

    @contextlib.contextmanager
    def mapped(self, start: int, size: int) -> Iterator[memoryview]:
        """A view of these bytes. The pages that were touched count as memory only inside it."""
        if self._mapping is None or len(self._mapping) < start + size:
            self._file.flush()
            self._mapping = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        mapping, before = self._mapping, start % mmap.PAGESIZE
        yield memoryview(mapping)[start : start + size]
        mapping.madvise(mmap.MADV_DONTNEED, start - before, size + before)

    def close(self) -> None:
        self._mapping = None
        if "_file" in vars(self):
            self._file.close()


@dataclass
class Reading:
    """What all readers of one source share."""

    source: Source
    any_keys_are_ids: bool  # See `ReadingRules`.
    settings: Settings
    scratch: Path
    media: MediaFolder | None = None  # If a processor takes the records.
    vocabulary: Callable[[], Vocabulary] | None = None  # An export's ids must be of this one.

    def __post_init__(self) -> None:
        self.notes = Notes()
        self.checked_labels: set[bytes] = set()
        # Picked rows, and text that was decompressed, converted or downloaded.
        self.content = Spool(self.scratch)
        self.index = Spool(self.scratch)  # Where each record lies.
        # Where readers left off in remote files, from the oldest to the newest.
        self.cursors: dict[Hashable, Any] = {}
        # Takes the place of `Reader.sequence` for remote files that another machine could read.
        self.remote_sequence: Callable[[Reader, int, int | None], Iterator[Pick]] | None = None

    def close(self) -> None:
        self.cursors.clear()
        self.content.close()
        self.index.close()

    def note(self, text: str) -> None:
        """Adds a sentence to the source's part of the report."""
        self.notes.sentences[text] = None

    def named_columns(self) -> set[str]:
        """Every column that the source's options could mean, folded, if they name its words."""
        words = self.source.text or self.source.messages or ()
        paths = [words] if isinstance(words, str) else list(words)
        paths += [self.source.tools] if paths and self.source.tools else []
        paths += [path for path, _, _ in self.source.filters or ()] if paths else []
        patterns = [getattr(self.source, name) or "" for name in ("text", *PARTNERS)]
        fields = (name for each in patterns for name in re.findall(r"\{([^{}]*)\}", each))
        names = [*paths, *patterns, *fields]
        return {fold(name) for name in (*names, *(name.split(".")[0] for name in names))} - {""}


@dataclass
class Reader(abc.ABC):
    """The records of one file, in sequence or by index."""

    number: int  # The file's place in its source, which is each record's `file`.
    shard: Shard
    reading: Reading
    estimate_elsewhere: float | None = None  # The `estimate` of whoever else reads the file.

    @abc.abstractmethod
    def sequence(self, start: int, stop: int | None) -> Iterator[Pick]:
        """The records from `start` up to `stop`, read no further than they are consumed."""

    @abc.abstractmethod
    def count(self, enough: int | None = None) -> int:
        """How many records there are. It may stop counting once it has `enough`."""

    @abc.abstractmethod
    def pick(self, indexes: Positions) -> list[Run]:
        """Runs that hold these records, one after another. They ascend, and have been counted."""

    def named(self, start: int, stop: int | None) -> Iterator[Pick]:
        """Like `sequence`, but a remote file's records may be left for others to read."""
        if self.shard.path or not self.reading.remote_sequence:
            return self.sequence(start, stop)
        return self.reading.remote_sequence(self, start, stop)

    def fetch(self, indexes: Positions) -> Run:
        """Reads records that `named` has left unread."""
        raise NotImplementedError

    def estimate(self) -> float | None:
        """About how many records there are, by what has been read so far. It reads nothing."""
        return None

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
