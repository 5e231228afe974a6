"""What passes between the stages: a record becomes a Document and then a Sample, or is Dropped."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calibfeed.contract.errors import CalibfeedError
from calibfeed_server.sources.records import MediaFile, Record

Ids = NDArray[np.int32]
Mask = NDArray[np.uint8]
Span = tuple[int, int]
Message = dict[str, Any]

# What stands for an image or a clip in a message's text, so that every content stays a string.
MARKS = {"image": "\ufdd0image\ufdd0", "audio": "\ufdd0audio\ufdd0"}
# The key under which a message keeps the parts that its marks stand for, until they are read.
MEDIA_PARTS = "\ufdd0parts"
# The key under which a tool's message keeps a result that was an object. "content" has its JSON.
RESULT = "\ufdd0result"


class BadRecord(Exception):
    """One record cannot be used. The message says why; the stage that catches it adds where."""


class Unclear(BadRecord):
    """An option of the source could make the record readable. The message gains those that do."""


class NeedsProcessor(Unclear):
    """The record holds media, and there is only a tokenizer."""


@dataclass(slots=True)
class Waveform:
    samples: list[Any]
    rate: int


@dataclass(slots=True, eq=False)
class Attachment:
    """An image or a clip, not yet decoded."""

    kind: str
    what: str  # For messages: "the image 'cat.png'".
    data: bytes | Waveform | MediaFile


@dataclass(slots=True)
class Media:
    text: str  # With the processor's placeholders.
    attachments: tuple[Attachment, ...]


@dataclass(slots=True)
class Chat:
    """A conversation in OpenAI's shape, whatever form its record had. Each content is a string."""

    messages: list[Message]
    tools: list[Any] | None = None
    template_kwargs: dict[str, Any] | None = None  # The record's own. The recipe's win over them.


class Segments(str):
    """A text joined from pieces, of which a loss mask selects only some."""

    spans: list[Span]

    @classmethod
    def of(cls, pieces: Iterable[tuple[str, bool]], between: str = "") -> "Segments":
        """Takes each piece with whether it is selected. Empty ones are left out."""
        kept = [(piece, selected) for piece, selected in pieces if piece]
        text, start = cls(between.join(piece for piece, _ in kept)), 0
        text.spans = []
        for piece, selected in kept:
            text.spans += [(start, start + len(piece))] * selected
            start += len(piece) + len(between)
        return text


class Exchange(Chat):
    """A prompt and its answer: a chat where there is a template, and text where there is none."""

    def joined(self) -> Segments:
        pieces = (
            (message.get(key, ""), message["role"] == "assistant" and message.get("weight") != 0)
            for message in self.messages
            for key in ("reasoning_content", "content")
        )
        return Segments.of(pieces, "\n\n")


@dataclass(slots=True)
class Tokens:
    ids: Ids
    mask: Mask | None = None
    restarts: tuple[int, ...] = ()  # Where positions start again from 0, after the first.


class RecordKey(NamedTuple):
    """What is hashed to know a record again."""

    position: str = ""
    content: str | Ids = ""
    prompt: str | Ids | None = None  # The part that gives its row, if that is not the whole.
    attachments: tuple[bytes, ...] = ()  # The hash of each.


@dataclass(slots=True)
class Origin:
    """Which record this was, and what the report needs to know of how it was read."""

    file: int
    index: int
    where: str
    form: str
    columns_left_out: tuple[str, ...] = ()  # Without those that are null or empty.
    unread: tuple[str, ...] = ()  # Those of them that hold something else for the model.
    fuller_text: str | None = None  # If one is longer than the text: the text= that reads both.
    unanswered: bool = False  # A chat in which the assistant says nothing, unless that was asked.
    omitted: tuple[str, ...] = ()  # Parts of a chat that its template does not print.
    plain: bool = False  # Text that no chat template has touched.
    placeholders: int = 0  # Times that the text says "<unk>".
    preamble: int = 0  # Tokens that the template puts before a chat's first turn.
    markup: int = 0  # Tokens that it puts around the turns.
    kinds: tuple[str, ...] = ()  # Of its attachments.
    wordless: bool = False  # Whether the model takes no tokens with them.
    key: RecordKey = RecordKey()  # What is hashed, so that another table knows the record.
    engine: str = "transformers"  # What encoded it.


@dataclass(slots=True)
class Partners:
    """A record's text, with the further ones that the tokenizer takes in the same call."""

    text: str
    text_pair: str | None
    target: str | None


@dataclass(slots=True)
class Document:
    origin: Origin
    content: str | Tokens
    framed: bool = False  # Whether the tokenizer adds its special tokens around the text.
    spans: list[Span] | None = None  # The assistant's characters, if a mask is wanted.
    media: Media | None = None
    partners: Partners | None = None


@dataclass(slots=True)
class Sample:
    origin: Origin
    ids: Ids
    mask: Mask | None
    length: int  # Before any cut.
    head: int = 0  # So many tokens at the start, and
    tail: int = 0  # so many at the end, are special ones that survive a cut.
    restarts: tuple[int, ...] = ()
    media: Media | None = None  # Until the processor has turned it into
    packed: NDArray[np.uint8] | None = None  # these tensors.
    partners: Partners | None = None  # These also become tensors.


@dataclass(slots=True)
class Seen:
    """What one filter found in a record."""

    passed: bool
    value: str | int | float | None  # Shortened. None if there is none to compare.
    problem: str | None = None  # Why there is none, unless it was null.


@dataclass(slots=True, eq=False)
class Dropped:
    """Takes a record's place in the stream, so that it is counted in its turn and no earlier."""

    reason: str
    problem: str | None = None  # For a bad row: where it is, and what is wrong.
    length: int = 0
    error: CalibfeedError | None = None  # It fails the build, unless the table is full before it.
    seen: tuple[Seen, ...] = ()  # For a filtered record: one for each of its source's filters.
    unclear: Record | None = None  # A skipped record, for which options may yet be suggested.


def bad_row(where: str, problem: object) -> Dropped:
    message = f"{where}: {str(problem).rstrip('.')}."
    # A template's own message can quote a lone surrogate, which nothing could send or store.
    return Dropped("bad_row", message.encode(errors="backslashreplace").decode())
