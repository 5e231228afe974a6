"""JSON files: an array of records, an object around one, or records one after another."""

import functools
from collections.abc import Iterator
from typing import Any

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.options import suggestion
from calibfeed_server.sources.formats.base import FileFormat, Reader, Reading
from calibfeed_server.sources.formats.decoding import Text
from calibfeed_server.sources.formats.json_cursor import Cursor
from calibfeed_server.sources.formats.json_values import (
    DECODER,
    only_texts,
    parse_json,
    parse_strict,
)
from calibfeed_server.sources.formats.lines import LineReader
from calibfeed_server.sources.formats.spans import Piece, SpanReader
from calibfeed_server.sources.shard import Shard
from calibfeed_server.sources.vocabulary import (
    ANSWERS,
    FOR_THE_MODEL,
    LOGGED_REQUESTS,
    LOGGED_RESPONSES,
    PROMPTS,
    TEXT,
    fold,
)

_MOST_NAMES = 20
_EVERY_KEY = "*"
_OF_AN_EXCHANGE = {*LOGGED_REQUESTS, *LOGGED_RESPONSES, *PROMPTS, *ANSWERS}


def open_json(number: int, shard: Shard, reading: Reading, named_jsonl: bool = False) -> Reader:
    """Opens JSON or JSON Lines by what the file holds, as each is often named as the other."""
    if not reading.source.field:
        reader = JsonLinesReader(number, shard, reading)
        if reading.source.format == "jsonl" or _has_record_lines(reader.text, named_jsonl):
            return reader
    return JsonReader(number, shard, reading)


def _has_record_lines(text: Text, named_jsonl: bool) -> bool:
    """Whether the text starts as JSON Lines does. In doubt, the file's name decides."""
    lines = [line.strip() for line in text.head().split(b"\n") if line.strip()]
    if not lines:
        return True
    try:
        first = DECODER.decode(lines[0].decode("latin-1"))
    except (ValueError, RecursionError):
        indented = lines[0] in (b"[", b"{", b"[{") and len(lines) > 1
        listed = lines[0].startswith(b"[") and lines[0].endswith(b",")
        long_list = len(lines) == 1 and lines[0].startswith(b"[") and not _opens_chat(lines[0])
        return named_jsonl and not (indented or listed or long_list)
    if len(lines) > 1:
        return True
    is_list_of_records = isinstance(first, list) and any(
        isinstance(item, (str, list, dict)) and not _is_turn(item) for item in first
    )
    is_chat = isinstance(first, list) and bool(first) and all(map(_is_turn, first))
    return (named_jsonl or is_chat) and not is_list_of_records


def _opens_chat(line: bytes) -> bool:
    """Whether a list that is too long to see whole starts with a turn or a token id."""
    try:
        item, _ = DECODER.raw_decode(line[1:].lstrip().decode("latin-1"))
    except (ValueError, RecursionError):
        return True
    return _is_turn(item) or isinstance(item, int)


def _is_turn(item: Any) -> bool:
    return isinstance(item, dict) and ("role" in item or {"from", "value"} <= item.keys())


class JsonLinesReader(LineReader):
    def parse(self, text: str, where: str) -> Any:
        # Files that were joined with `cat` keep a byte-order mark in the middle.
        return parse_json(text.removeprefix("\ufeff"), where, self.reading.settings)

    def parse_bytes(self, data: bytes) -> Any:
        return parse_strict(data, self.reading.settings)

    def texts(self, pieces: list[bytes]) -> list[str] | None:
        return only_texts(pieces, self.reading.settings)


class JsonReader(SpanReader):
    def pieces(self, chunks: Iterator[bytes]) -> Iterator[Piece]:
        path = self._path
        cursor = Cursor(chunks, self)
        if not path and cursor.peek() == "[":
            yield from self._descend(cursor, [], 0)
            if cursor.peek():
                raise InvalidRequest(
                    f"{cursor.where}: more follows the JSON array. If each line is a record, "
                    "pass format='jsonl'."
                )
        while cursor.peek():
            yield from self._descend(cursor, path, 0)

    def where(self, index: int, line: int) -> str:
        return f"{self.shard.name} line {line} (record {index + 1})"

    def parse(self, text: str, where: str) -> Any:
        return parse_json(text, where, self.reading.settings)

    def parse_bytes(self, data: bytes) -> Any:
        return parse_strict(data, self.reading.settings)

    def _descend(self, cursor: Cursor, path: list[str], depth: int) -> Iterator[Piece]:
        """The records at `path`. Lists on the way are flattened, and the last one holds them."""
        self.reading.settings.enforce("max_nesting", depth, f"The nesting of {self.shard.name}")
        kind = cursor.peek()
        if kind == "[":
            for _ in cursor.items():
                if path:
                    yield from self._descend(cursor, path, depth + 1)
                else:
                    yield cursor.piece()
        elif not path:
            yield cursor.piece()
        else:
            where = cursor.where
            keys = []
            for key in cursor.names() if kind == "{" else ():
                keys.append(key)
                if path[0] in (key, _EVERY_KEY):
                    yield from self._descend(cursor, path[1:], depth + 1)
                else:
                    cursor.skip()
            if path[0] not in keys and (kind != "{" or path[0] != _EVERY_KEY):
                raise InvalidRequest(
                    f"{where}: field= asks for {path[0]!r:.80}, but the keys here are "
                    f"{keys[:_MOST_NAMES]}.{suggestion(path[0], keys)}"
                )

    @functools.cached_property
    def _path(self) -> list[str]:
        """The keys that lead to the records: `field=`, or else what the outer object shows."""
        if self.reading.source.field:
            return self.reading.source.field.split(".")
        cursor = Cursor(self.text.chunks(), self)
        if cursor.peek() != "{":
            return []
        shape = _Shape(cursor, self.reading.named_columns() or {TEXT})
        if cursor.peek() or shape.is_record:
            return []
        if len(shape.lists) > 1:
            raise InvalidRequest(
                f"{self.shard.name} has several lists that could hold the records: "
                f"{', '.join(shape.lists)}. Choose one, as in field={shape.lists[0]!r}."
            )
        by_id = shape.kinds == {'"'} and (shape.numbered or self.reading.any_keys_are_ids)
        path = shape.lists or ([_EVERY_KEY] if by_id or shape.kinds == {"{"} else [])
        if path:
            self.reading.note(f"The records of {self.shard.name} are those of field={path[0]!r}.")
        return path


class _Shape:
    """What the values of a document's outer object are like."""

    def __init__(self, cursor: Cursor, text_columns: set[str]) -> None:
        self.lists: list[str] = []  # The keys that hold lists of records.
        self.kinds: set[str] = set()  # The first character of each value.
        self.numbered = True  # Whether each key has a digit, as an id does.
        self.is_record = False
        known: dict[str, set[str]] = {'"': set(), "{": set()}  # The keys of texts, and of objects.
        for key in cursor.names():
            kind = cursor.peek()
            self.kinds.add(kind)
            known.get(kind, set()).update({fold(key)} & _OF_AN_EXCHANGE)
            self.numbered &= any(map(str.isdigit, key))
            self.is_record |= kind == '"' and fold(key) in text_columns
            if kind == "[":
                self._see_list(key, cursor)
            else:
                cursor.skip()
        texts, objects = known.values()
        is_log = bool(objects & {*LOGGED_REQUESTS} and objects & {*LOGGED_RESPONSES})
        is_log = is_log and (not self.lists or "request" in objects)
        is_exchange = texts & {*PROMPTS} and texts & {*ANSWERS}
        # Beside a list of another name, "input" and "output" may only describe its records.
        self.is_record |= bool(
            is_log or (is_exchange and {*map(fold, self.lists)} <= FOR_THE_MODEL)
        )

    def _see_list(self, key: str, cursor: Cursor) -> None:
        for number, _ in enumerate(cursor.items()):
            data = cursor.piece()[2]
            if number == 0 and data[:1] in b'{["' and len(self.lists) < _MOST_NAMES:
                self.lists.append(key)
                self.is_record |= _is_turn(DECODER.decode(data.decode("latin-1")))


FORMAT = FileFormat(open_json, options=("field",))
