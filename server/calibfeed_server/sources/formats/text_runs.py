"""Records of a text file that are found but not parsed: as bytes, or as spans of the file."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from calibfeed_server.sources.formats.base import Spool
from calibfeed_server.sources.formats.decoding import Text
from calibfeed_server.sources.notes import Notes
from calibfeed_server.sources.records import Fetch, Positions, Record, Run, TextRecord
from calibfeed_server.sources.shard import Shard

# A row for each record: offset, size and line.
Spans = NDArray[np.int64]


class Parser(Protocol):
    """What a run needs of the reader that found it."""

    number: int
    shard: Shard
    text: Text

    def record(self, index: int, line: int, data: bytes) -> Record: ...

    def texts(self, pieces: list[bytes]) -> list[str] | None: ...

    def detached(self) -> "Parser": ...


@dataclass(eq=False)
class Pieces(Run):
    """Records as their bytes. A file that is read in sequence gives these."""

    parser: Parser
    indexes: list[int] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    data: list[bytes] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    settled: bool = False  # Whether parsing them will not look at the file.

    def append(self, index: int, line: int, data: bytes) -> None:
        self.indexes.append(index)
        self.lines.append(line)
        self.data.append(data)
        self.sizes.append(len(data))

    @property
    def group(self) -> int:
        return self.parser.number

    @property
    def notes(self) -> Notes:
        return self.parser.text.notes

    def record(self, place: int) -> Record:
        return self.parser.record(self.indexes[place], self.lines[place], self.data[place])

    def texts(self) -> list[TextRecord] | None:
        if (texts := self.parser.texts(self.data)) is None:
            return None
        return list(zip(itertools.repeat(self.parser.number), self.indexes, texts))

    def gather(self, parts: Sequence[tuple["Pieces", Positions]]) -> "Pieces":
        gathered = Pieces(self.parser.detached())
        for run, places in parts:
            for at in places.tolist():
                gathered.append(run.indexes[at], run.lines[at], run.data[at])
        return gathered

    @property
    def needs_local_files(self) -> bool:
        """A record that is not UTF-8 is read by what the rest of its file shows."""
        return self.parser.shard.path is not None and not self.settled

    def self_contained(self) -> "Pieces":
        self.parser.text.settle(self.data)
        return replace(self, settled=True)


@dataclass(eq=False)
class TextSpans(Run):
    """Records as spans of a local file, or of a spool that holds the file's text."""

    parser: Parser
    indexes: Positions
    spans: Spans  # Offsets count from the start of the file or the spool.
    spool: Spool | None = None

    def __post_init__(self) -> None:
        self.sizes = self.spans[:, 1]

    needs_local_files = True

    @property
    def group(self) -> int:
        return self.parser.number

    def record(self, place: int) -> Record:
        one = slice(place, place + 1)
        return replace(self, indexes=self.indexes[one], spans=self.spans[one])._read().record(0)

    def gather(self, parts: Sequence[tuple["TextSpans", Positions]]) -> Run:
        indexes = np.concatenate([run.indexes[places] for run, places in parts])
        spans = np.concatenate([run.spans[places] for run, places in parts])
        gathered = TextSpans(self.parser.detached(), indexes, spans, self.spool)
        return gathered._read() if self.spool else gathered

    def loaded(self, fetch: Fetch) -> Pieces:
        return self._read()

    def self_contained(self) -> Pieces:
        return self._read().self_contained()

    def _read(self) -> Pieces:
        starts, sizes, lines = self.spans.T.tolist()
        if self.spool:
            data = list(map(self.spool.read, starts, sizes))
        else:
            with self.parser.shard.open() as file:
                data = [os.pread(file.fileno(), *span) for span in zip(sizes, starts, strict=True)]
        return Pieces(self.parser, self.indexes.tolist(), lines, data, sizes)
