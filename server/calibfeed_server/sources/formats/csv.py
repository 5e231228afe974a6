"""CSV. Every cell stays the text that was typed: no number, date or null is inferred."""

import csv
import functools
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from calibfeed.contract.plurals import counted
from calibfeed_server.sources.formats.base import BadRecord, FileFormat
from calibfeed_server.sources.formats.csv_headers import FENCE, Header, find_header
from calibfeed_server.sources.formats.lines import each_line
from calibfeed_server.sources.formats.spans import Piece, SpanReader
from calibfeed_server.sources.records import Cells

# The server's own limit on a record applies instead.
csv.field_size_limit(sys.maxsize)


class CsvReader(SpanReader):
    usual_delimiter = ","

    @functools.cached_property
    def _header(self) -> Header:
        is_all = self.text.head_is_all
        return find_header(
            self._head(), is_all, self.usual_delimiter, self.shard.name, self.reading
        )

    def _head(self) -> str:
        head = self.text.head()
        if not self.text.head_is_all and b"\n" in head:
            head = head[: head.rindex(b"\n") + 1]
        try:
            return self.text.decode(head)
        except BadRecord:
            return head.decode(errors="replace")

    @functools.cached_property
    def _quotes_are_text(self) -> bool:
        """Whether each first line is a whole row, with quotes that no writer of CSV would leave.

        Tables with tabs or bars, or of one column, are often written without any quoting.
        """
        header = self._header
        width, separator = len(header.names), re.escape(header.delimiter)
        lines = self._head().replace("\r", "").split("\n")[header.last_line :]
        if header.spaced or (width > 1 and not self._are_whole_rows(filter(None, lines))):
            return False
        quoted = rf'(?<![^{separator}\n])"[^"]*(?:""[^"]*)*(?:"(?![^{separator}\n])|\Z)'
        if '"' not in re.sub(quoted, "", "\n".join(lines)):
            return False
        self.reading.note(f"{self.shard.name} was written without quoting, so its quotes are text.")
        return True

    def _are_whole_rows(self, lines: Iterable[str]) -> bool:
        delimiter, width = self._header.delimiter, len(self._header.names)
        if delimiter not in "\t|" or width == 1:
            return False
        return all(line.count(delimiter) == width - 1 for line in lines)

    def pieces(self, chunks: Iterator[bytes]) -> Iterator[Piece]:
        header = self._header
        filler = b' \t\r"' + header.delimiter.encode()[:1] * header.delimiter.isascii()
        header_text = None
        unread = each_line(chunks, self.check_size)
        put_back: list[Piece] = []  # Lines that a broken quote had taken, the next one last.

        def next_line() -> Piece | None:
            return put_back.pop() if put_back else next(unread, None)

        while piece := next_line():
            _, line, data = piece
            if line <= header.last_line:
                header_text = data.rstrip(b"\r")
                continue
            if data.startswith(b"```") and FENCE.fullmatch(_plain(data)):
                continue
            if b'"' in data and not self._quotes_are_text:
                piece = self._quoted_row(piece, iter(next_line, None), put_back)
            if piece[2].strip(filler) and not self._repeats(piece[2], header_text):
                yield piece

    def _repeats(self, data: bytes, header_text: bytes | None) -> bool:
        """Whether a row is the header again, as in files that were joined with `cat`."""
        wide = len(self._header.names) > 1
        return wide and data.rstrip(b"\r").removeprefix(b"\xef\xbb\xbf") == header_text

    def _quoted_row(self, first: Piece, lines: Iterator[Piece], put_back: list[Piece]) -> Piece:
        """The row that starts at `first`, over all its lines. With broken quoting it has one."""
        start, line, _ = first
        taken = [first]

        def texts() -> Iterator[str]:
            yield _plain(first[2])
            for piece in lines:
                taken.append(piece)
                self.check_size(piece[0] - start, line)
                yield _plain(piece[2])

        try:
            self._split(texts())
            joined = not self._are_whole_rows(_plain(piece[2]) for piece in taken)
        except csv.Error:
            joined = False
        if not joined:
            put_back += reversed(taken[1:])
            return first
        return start, line, b"\n".join(piece[2] for piece in taken)

    def detached(self) -> SpanReader:
        if len(self._header.names) == 1:
            _ = self._pads_rows  # `parse` asks this, and the copy cannot look at the file.
        return super().detached()

    def parse(self, text: str, where: str) -> Any:
        names = self._header.names
        cells = self._cells(text.replace("\r\n", "\n").removesuffix("\r"))
        if any(cell.strip() for cell in cells[len(names) :]):
            raise BadRecord(
                f"the row has {len(cells)} cells for {counted(len(names), 'column')}; "
                f"quote cells that hold {self._header.delimiter!r}, or pass delimiter="
            )
        if len(cells) < len(names):
            self.reading.note(f"Some rows of {self.shard.name} end early; the rest count as empty.")
            cells += [""] * (len(names) - len(cells))
        return Cells(
            (name or f"column {at + 1}", cell)
            for at, (name, cell) in enumerate(zip(names, cells, strict=False))
        )

    def _cells(self, text: str) -> list[str]:
        delimiter, width = self._header.delimiter, len(self._header.names)
        quoted = '"' in text and not self._quotes_are_text
        if (
            width == 1
            and not (quoted and text.startswith('"'))
            and not self.reading.source.delimiter
        ):
            # With one column there is no separator, so a comma is text.
            return [text.removesuffix(delimiter) if self._pads_rows else text]
        if not quoted and not self._header.spaced:
            return text.split(delimiter)
        try:
            first, *rest = self._split([text])
            # The reader also skips the spaces that start a row, but they follow no separator.
            indent = len(text) - len(text.lstrip(" ")) if self._header.spaced else 0
            return [" " * indent + first, *rest]
        except csv.Error:
            pass
        if delimiter in "\t|" and text.count(delimiter) == width - 1:
            return text.split(delimiter)
        raise BadRecord('a quoted cell is not closed, or has a quote that is not doubled ("")')

    def _split(self, lines: Iterable[str]) -> list[str]:
        delimiter, spaced = self._header.delimiter, self._header.spaced
        return next(csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True))

    @functools.cached_property
    def _pads_rows(self) -> bool:
        """Whether the header, and so every row, ends in a separator."""
        lines = self.text.head().split(b"\n")[: self._header.last_line]
        return bool(lines) and lines[-1].rstrip(b"\r").endswith(self._header.delimiter.encode())


def _plain(line: bytes) -> str:
    """A line as text that the csv module accepts. It serves only to follow the quotes."""
    return line.decode(errors="replace").replace("\r", "").replace("\0", " ")


FORMAT = FileFormat(CsvReader, options=("delimiter", "column_names"))
