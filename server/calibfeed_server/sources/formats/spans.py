"""What text formats share. One scan notes where records lie, and only sampled ones are parsed."""

import abc
import copy
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from calibfeed_server.sources.formats.base import BadRecord, Reader, Reading
from calibfeed_server.sources.formats.decoding import Text
from calibfeed_server.sources.formats.text_runs import Pieces, TextSpans
from calibfeed_server.sources.formats.text_runs import Spans as Spans
from calibfeed_server.sources.records import Pick, Positions, Record, Run
from calibfeed_server.sources.shard import Shard

# A record's offset in the text, its first line's number, and its bytes.
Piece = tuple[int, int, bytes]

_SPAN_BYTES = 24
_SPANS_AT_ONCE = 1024
# A run of pieces ends at so many bytes, since any record of it keeps all in memory.
_RUN_BYTES = 64 * 1024


class SpanReader(Reader):
    """A reader of a text format. A subclass says how to cut the text and how to parse a piece."""

    def __init__(self, number: int, shard: Shard, reading: Reading) -> None:
        super().__init__(number, shard, reading)
        self.text = Text(shard, reading)
        self._count = 0
        self._complete = False
        self._density = 0.0  # Records for each byte, in what was last read in sequence.
        self._content_start = self._index_start = 0

    @abc.abstractmethod
    def pieces(self, chunks: Iterator[bytes]) -> Iterator[Piece]:
        """Cuts the text, which comes as chunks of UTF-8, into records."""

    @abc.abstractmethod
    def parse(self, text: str, where: str) -> Any:
        """One record's value. Raises BadRecord.

        It may run in another process, on a `detached` copy of the reader.
        """

    def spans(self, chunks: Iterator[bytes]) -> Iterator[Spans]:
        """Where the records lie. A subclass may know a faster way than through `pieces`."""
        found = ((start, len(data), line) for start, line, data in self.pieces(chunks))
        while block := list(itertools.islice(found, _SPANS_AT_ONCE)):
            yield np.array(block, dtype=np.int64)

    def parse_bytes(self, data: bytes) -> Any:
        """A subclass may know a fast way to a record's value. None leaves the record to `parse`."""
        return None

    def texts(self, pieces: list[bytes]) -> list[str] | None:
        """A subclass may know a fast way to the texts of records that hold nothing else."""
        return None

    def where(self, index: int, line: int) -> str:
        return f"{self.shard.name} line {line}"

    def check_size(self, size: int, line: int) -> None:
        settings = self.reading.settings
        if size > settings.max_record_bytes:
            what = f"The size of the record at {self.shard.name} line {line}"
            raise settings.exceeded("max_record_bytes", what)

    def detached(self) -> "SpanReader":
        """A copy that can be pickled, parses records without the file, and has notes of its own."""
        other = copy.copy(self)
        other.shard = self.shard.detached()
        other.reading = dataclasses.replace(self.reading, media=None, vocabulary=None)
        other.text = self.text.detached(other.shard, other.reading)
        return other

    def sequence(self, start: int, stop: int | None) -> Iterator[Pick]:
        pieces = enumerate(self.pieces(self.text.chunks()))
        run, size = Pieces(self), 0
        for index, (offset, line, data) in itertools.islice(pieces, start, stop):
            self._density = (index + 1) / (offset + len(data) + 1)
            run.append(index, line, data)
            yield run, len(run.sizes) - 1
            if (size := size + len(data) + _SPAN_BYTES) >= _RUN_BYTES:
                run, size = Pieces(self), 0

    def count(self, enough: int | None = None) -> int:
        if not self._complete and (enough is None or self._count < enough):
            self._scan(enough)
        return self._count

    def estimate(self) -> float | None:
        guess = self._density * self.text.expansion * self.shard.stored_bytes()
        return self._count if self._complete else guess or None

    def pick(self, indexes: Positions) -> list[Run]:
        found = []
        for near in np.split(indexes, np.flatnonzero(np.diff(indexes // _SPANS_AT_ONCE)) + 1):
            start, count = int(near[0]), int(near[-1] - near[0]) + 1
            at = self._index_start + start * _SPAN_BYTES
            data = self.reading.index.read(at, count * _SPAN_BYTES)
            found.append(np.frombuffer(data, np.int64).reshape(-1, 3)[near - start])
        spans, offset = np.concatenate(found), self.text.offset_in_file
        spans[:, 0] += self._content_start if offset is None else offset
        return [TextSpans(self, indexes, spans, self.reading.content if offset is None else None)]

    def _scan(self, enough: int | None) -> None:
        chunks: Iterator[bytes] = self.text.chunks()
        if self.text.offset_in_file is None:
            chunks = self._spooling(chunks)
        self._content_start, self._index_start = self.reading.content.size, self.reading.index.size
        self._count = 0
        for spans in self.spans(chunks):
            self.reading.index.append(spans.tobytes())
            self._count += len(spans)
            if enough is not None and self._count >= enough:
                return
        self._complete = True

    def _spooling(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            self.reading.content.append(chunk)
            yield chunk

    def record(self, index: int, line: int, data: bytes) -> Record:
        self.check_size(len(data), line)
        where = self.where(index, line)
        try:
            if (value := self.parse_bytes(data)) is None:
                value = self.parse(self.text.decode(data), where)
        except BadRecord as error:
            return Record(self.number, index, where, None, str(error), len(data))
        return Record(self.number, index, where, value, None, len(data))
