"""What passes between the stages: a record becomes a Document, a Sample, and part of a Fitted."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]
Mask = NDArray[np.uint8]
Span = tuple[int, int]
Message = dict[str, Any]


class BadRecord(Exception):
    """One record cannot be used. The message says why; the stage that catches it adds where."""


@dataclass(slots=True)
class Chat:
    messages: list[Message]
    tools: list[Any] | None = None


@dataclass(slots=True)
class Tokens:
    ids: Ids
    mask: Mask | None = None
    restarts: tuple[int, ...] = ()  # Where positions start again from 0, after the first.


@dataclass(slots=True)
class Origin:
    """Which record this was, and what the report needs to know of how it was read."""

    file: int
    index: int
    where: str
    form: str
    columns_left_out: tuple[str, ...] = ()
    omitted: tuple[str, ...] = ()  # Parts of a chat that its template does not print.
    plain: bool = False  # Text that no chat template has touched.
    placeholders: int = 0  # Times that the text says "<unk>".
    preamble: int = 0  # Tokens that the template puts before a chat's first turn.
    markup: int = 0  # Tokens that it puts around the turns.


@dataclass(slots=True)
class Document:
    origin: Origin
    content: str | Tokens
    framed: bool = False  # Whether the tokenizer adds its special tokens around the text.
    spans: list[Span] | None = None  # The assistant's characters, if a mask is wanted.


@dataclass(slots=True)
class Sample:
    origin: Origin
    ids: Ids
    mask: Mask | None
    length: int  # Before any cut.
    head: int = 0  # So many tokens at the start, and
    tail: int = 0  # so many at the end, are special ones that survive a cut.
    restarts: tuple[int, ...] = ()


@dataclass(slots=True)
class Dropped:
    """Takes a record's place in the stream, so that it is counted in its turn and no earlier."""

    reason: str
    problem: str | None = None  # For a bad row: where it is, and what is wrong.
    length: int = 0


@dataclass(slots=True)
class Fitted:
    """A row, with each sample that it draws on and how many of that sample's tokens it holds."""

    ids: Ids
    mask: Mask | None
    segments: list[int]
    pieces: list[tuple[Sample, int]]
    dropped: str | None = None  # Why the row stays out of the table.


def bad_row(where: str, problem: object) -> Dropped:
    message = f"{where}: {str(problem).rstrip('.')}."
    # A template's own message can quote a lone surrogate, which nothing could send or store.
    return Dropped("bad_row", message.encode(errors="backslashreplace").decode())
