"""Plain text. It is read by line, paragraph or file, and written for llama.cpp."""

from collections.abc import Iterator
from typing import Any

from calibfeed_server.sources.formats import imatrix
from calibfeed_server.sources.formats.base import FileFormat, Opener, Reader, Reading
from calibfeed_server.sources.formats.lines import LineReader, each_line
from calibfeed_server.sources.formats.spans import Piece, SpanReader
from calibfeed_server.sources.shard import Shard


class ParagraphReader(SpanReader):
    """Blank lines part the records."""

    def pieces(self, chunks: Iterator[bytes]) -> Iterator[Piece]:
        lines: list[bytes] = []
        start = first = 0
        for offset, line, data in each_line(chunks, self.check_size):
            if data.strip():
                if not lines:
                    start, first = offset, line
                lines.append(data)
                self.check_size(offset + len(data) - start, first)
            elif lines:
                yield start, first, b"\n".join(lines)
                lines = []
        if lines:
            yield start, first, b"\n".join(lines)

    def parse(self, text: str, where: str) -> Any:
        return text.replace("\r\n", "\n").removesuffix("\r")


class WholeFileReader(SpanReader):
    def pieces(self, chunks: Iterator[bytes]) -> Iterator[Piece]:
        data = bytearray()
        for chunk in chunks:
            data += chunk
            self.check_size(len(data), 1)
        yield 0, 1, bytes(data)

    def where(self, index: int, line: int) -> str:
        return self.shard.name

    def parse(self, text: str, where: str) -> Any:
        return text.replace("\r\n", "\n")


def _open(number: int, shard: Shard, reading: Reading) -> Reader:
    by_unit: dict[str, Opener]
    by_unit = {"line": LineReader, "paragraph": ParagraphReader, "file": WholeFileReader}
    return by_unit[reading.source.unit](number, shard, reading)


FORMAT = FileFormat(_open, (imatrix.write,), options=("unit",))
