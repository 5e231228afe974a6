"""What sources hand to the pipeline."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from calibfeed_server.sources.access import Access
from calibfeed_server.sources.notes import Notes

# Stands in a record for a column that its reader passed over, as no option names it.
UNREAD = ...


class Cells(dict[str, str]):
    """A row of a CSV file. Its values are all text, even those that spell a number."""


class Struct(dict[str, Any]):
    """An object from Arrow, whose null keys were taken out. A path to one of them finds null."""

    _null_keys: tuple[str, ...] = ()  # With an underscore, which hides it from chat templates.

    @classmethod
    def of(cls, own: dict[str, Any], stored: dict[str, Any]) -> "Struct":
        struct = cls(own)
        struct._null_keys = tuple(key for key in stored if key not in own)
        return struct

    def with_nulls(self) -> dict[str, Any]:
        return dict.fromkeys(self._null_keys) | self


@dataclass(frozen=True)
class MediaFile:
    name: str
    read: Callable[[int], bytes]  # At most so many bytes.


# Takes a record's path.
FindFile = Callable[[str], MediaFile | None]


def no_media(file: int, path: str) -> None:
    return None


@dataclass(slots=True)
class Record:
    file: int  # Index into `RecordStream.files`.
    index: int  # Position among that file's records, from 0.
    where: str  # For messages: "chats.jsonl line 7".
    value: Any  # Usually a string or a dict; None if there is a problem.
    problem: str | None = None  # Why the record could not be read. It is then a bad row.
    size: int = field(default=0, compare=False)  # About how many bytes it has.


@dataclass(frozen=True)
class SourceFiles:
    """What the stages know of a source's files. It can be pickled."""

    files: list[str]  # Their names.
    file_ids: list[str]  # For each file, what stands for its bytes and for how they are read.
    # Takes `Record.file` and a path in that record.
    find_media: Callable[[int, str], MediaFile | None] = no_media
    # Lists the source again in another process, and gives its `find_media` there.
    reopen: Callable[[Access, Path], Callable[[int, str], MediaFile | None]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return SourceFiles, (self.files, self.file_ids, no_media, self.reopen)


@dataclass
class RecordStream:
    """One source's records in sample order, read no further than they are consumed."""

    records: Iterator[Record]
    files: SourceFiles
    sampling: str  # For the report: how the order was drawn.
    in_order: Callable[[], Iterator[Record]]  # The same records, as their files hold them.
    notes: Notes = field(default_factory=Notes)  # They may grow during reading.
    # How many records there are, if that is cheap to find out.
    count: Callable[[], int | None] = field(default=lambda: None)


def from_records(values: Sequence[Any], name: str, file_id: str | None = None) -> RecordStream:
    """A stream of records that are in memory, in their order. `input_ids` may be NumPy arrays.

    A record's position is hashed with `file_id`, or else with `name`. So `exclude` takes the
    records of two streams with one id for the same.
    """

    def records() -> Iterator[Record]:
        for index, value in enumerate(values):
            yield Record(0, index, f"{name} record {index + 1}", value, size=_size_of(value))

    files = SourceFiles([name], [file_id or name])
    sampling = "the first records, in order"
    return RecordStream(records(), files, sampling, records, count=lambda: len(values))


def _size_of(value: Any) -> int:
    """About how many bytes a record has, by its text and lists alone."""
    cells = value.values() if isinstance(value, dict) else [value]
    return sum(len(cell) for cell in cells if isinstance(cell, (str, bytes, list)))
