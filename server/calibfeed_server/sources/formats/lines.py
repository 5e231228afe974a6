"""Cuts text into lines, for the formats that are made of them."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calibfeed_server.sources.formats.spans import Piece, SpanReader, Spans

_END_OF_FILE = b"\x1a"  # Left by DOS tools.
_LONG_LINE_BYTES = 2048


def whole_lines(
    chunks: Iterator[bytes], check_size: Callable[[int, int], None]
) -> Iterator[tuple[int, bytes, Spans]]:
    """Blocks of text with their offsets, and the span of each line without its line feed."""
    offset, line = 0, 1
    waiting: list[bytes] = []
    waiting_size = 0
    for chunk in chunks:
        if not len(ends := _line_feeds(chunk)):
            waiting.append(chunk)
            waiting_size += len(chunk)
            check_size(waiting_size, line)
            continue
        # Only the line that began in an earlier chunk is copied.
        first = b"".join([*waiting, chunk[: ends[0] + 1]])
        yield offset, first, np.array([[0, len(first) - 1, line]], np.int64)
        offset += waiting_size
        spans = np.empty((len(ends) - 1, 3), np.int64)
        spans[:, 0] = ends[:-1] + 1
        spans[:, 1] = ends[1:] - spans[:, 0]
        spans[:, 2] = np.arange(line + 1, line + len(ends))
        yield offset, chunk, spans
        used = int(ends[-1]) + 1
        offset, line = offset + used, line + len(ends)
        waiting, waiting_size = [chunk[used:]], len(chunk) - used
    if last := b"".join(waiting).removesuffix(_END_OF_FILE):
        yield offset, last, np.array([[0, len(last), line]], np.int64)


def _line_feeds(chunk: bytes) -> NDArray[np.int64]:
    """The offsets of the line feeds. `find` is faster for long lines, and NumPy for short ones."""
    ends: list[int] = []
    end = -1
    for _ in range(len(chunk) // _LONG_LINE_BYTES):
        if (end := chunk.find(10, end + 1)) < 0:
            return np.array(ends, np.int64)
        ends.append(end)
    rest = np.flatnonzero(np.frombuffer(chunk, np.uint8, offset=end + 1) == 10) + (end + 1)
    return np.concatenate([np.array(ends, np.int64), rest])


def each_line(chunks: Iterator[bytes], check_size: Callable[[int, int], None]) -> Iterator[Piece]:
    """Every line, blank or not, without its line feed."""
    for offset, block, spans in whole_lines(chunks, check_size):
        for start, size, line in spans.tolist():
            yield offset + start, line, block[start : start + size]


class LineReader(SpanReader):
    """Each line that is not blank is a record."""

    def pieces(self, chunks: Iterator[bytes]) -> Iterator[Piece]:
        return (piece for piece in each_line(chunks, self.check_size) if piece[2].strip())

    def spans(self, chunks: Iterator[bytes]) -> Iterator[Spans]:
        for offset, block, spans in whole_lines(chunks, self.check_size):
            # A blank line starts with white space, and an empty one with its line feed.
            (doubtful,) = (np.frombuffer(block, np.uint8).take(spans[:, 0]) <= 32).nonzero()
            if len(doubtful):
                lines = (block[start : start + size] for start, size, _ in spans[doubtful].tolist())
                spans = np.delete(spans, doubtful[[not line.strip() for line in lines]], 0)
            spans[:, 0] += offset
            yield spans

    def parse(self, text: str, where: str) -> Any:
        return text.removeprefix("\ufeff").removesuffix("\r")
