"""What sources hand to the pipeline."""

import abc
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calibfeed.contract.errors import CalibfeedError
from calibfeed_server.sources.access import Access
from calibfeed_server.sources.notes import Notes
from calibfeed_server.store.row_blocks import Lists

if TYPE_CHECKING:
    from calibfeed_server.sources.portions import Portions

Positions = NDArray[np.int64]

# Stands in a record for a column that its reader passed over, as no option names it.
UNREAD = ...


class Cells(dict[str, str]):
    """A row of a CSV file. Its values are all text, even those that spell a number."""


class BareMedia(dict[str, str]):
    """The record of an image or a clip that came as a file, with nothing that describes it."""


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


# The file, the index and the text of a record that has nothing else.
TextRecord = tuple[int, int, str]


class NumberColumns(NamedTuple):
    """Records that hold nothing but lists of whole numbers, such as `input_ids`."""

    files: Positions
    indexes: Positions
    columns: dict[str, Lists]


class Run(abc.ABC):
    """Records that a reader has found, but need not have read or parsed. Each has a place in it.

    The plan deals in these, so that the work on each record is left to the map.
    """

    indexes: Any  # Each record's `index`.
    sizes: Any  # About how many bytes each has.
    is_remote = False  # Whether loading them is a download.
    media: Any = None  # Whether each holds an image or a clip, if whoever read them has looked.

    @property
    def group(self) -> Hashable:
        """Runs of one class can be gathered into one if this is equal."""
        return None

    @abc.abstractmethod
    def record(self, place: int) -> Record:
        """Reads and parses one record."""

    @abc.abstractmethod
    def gather(self, parts: Sequence[tuple[Any, Positions]]) -> "Run":
        """A run that can be pickled, of the records at these places of runs in this one's group."""

    # The rest is asked only of runs that were gathered.

    def loaded(self, fetch: "Fetch") -> "Run":
        """The same records, with their bytes in memory."""
        return self

    @property
    def notes(self) -> Notes:
        """The notes that parsing its records has made."""
        return Notes()

    @property
    def needs_local_files(self) -> bool:
        return False

    def self_contained(self) -> "Run":
        """The same records, in a run that needs no local file."""
        return self

    def number_columns(self) -> NumberColumns | None:
        """The records as arrays, if all their columns are lists of whole numbers."""
        return None

    def texts(self) -> list[TextRecord] | None:
        """The records, if a fast way shows that each holds nothing but a text."""
        return None


# A record that is not parsed: its run, and its place there.
Pick = tuple[Run, int]
# Downloads the records with these indexes from one of a source's files.
Fetch = Callable[[int, Positions], Run]
# Takes a source's number of records, and gives positions among them in rounds.
Order = Callable[[int], Iterable[Positions]]


def picks_of(run: Run) -> Iterator[Pick]:
    return zip(itertools.repeat(run), range(len(run.sizes)))


def parsed(picks: Iterable[Pick]) -> Iterator[Record]:
    return (run.record(place) for run, place in picks)


class Parsed(Run):
    """Records that are parsed already. An error stands for one that could not be."""

    def __init__(self, records: list[Record | CalibfeedError]) -> None:
        self._records = records
        self.indexes = [getattr(record, "index", 0) for record in records]
        self.sizes = [getattr(record, "size", 0) for record in records]

    def record(self, place: int) -> Record:
        if isinstance(found := self._records[place], CalibfeedError):
            raise found
        return found

    def gather(self, parts: Sequence[tuple["Parsed", Positions]]) -> "Parsed":
        return Parsed([run._records[at] for run, places in parts for at in places.tolist()])

    def number_columns(self) -> NumberColumns | None:
        """Only of NumPy's arrays, since a list may hold anything."""
        values: list[Any] = [getattr(record, "value", None) for record in self._records]
        if not all(type(value) is dict and list(value) == list(values[0]) for value in values):
            return None
        columns = {}
        for name in values[0]:
            arrays = [value[name] for value in values]
            if not all(_is_numbers(array) and array.dtype == arrays[0].dtype for array in arrays):
                return None
            columns[name] = Lists(np.concatenate(arrays), np.array(list(map(len, arrays))))
        files = np.array([getattr(record, "file", 0) for record in self._records])
        return NumberColumns(files, np.array(self.indexes), columns)


def _is_numbers(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu"


def as_picks(records: Iterable[Record]) -> Iterator[Pick]:
    return ((Parsed([record]), 0) for record in records)


def _only_in_order(order: Order) -> Iterator[Pick]:
    raise CalibfeedError("These records can be read only in their order.")


def _not_remote(file: int, indexes: Positions) -> Run:
    raise CalibfeedError("A chunk names remote rows, and its mapper has no access to their source.")


@dataclass(frozen=True)
class SourceFiles:
    """What the map knows of a source's files. Once unpickled, it reads them only after `reopen`."""

    files: list[str]  # Their names.
    file_ids: list[str]  # For each file, what stands for its bytes and for how they are read.
    # Takes `Record.file` and a path in that record.
    find_media: Callable[[int, str], MediaFile | None] = no_media
    fetch: Fetch = _not_remote
    # Gives the same files in another process, with its own access and scratch folder.
    reopen: Callable[[Access, Path], "SourceFiles"] | None = None
    portions: "Portions | None" = None
    is_remote: bool = False  # Whether any machine can download all of them, media included.

    def __reduce__(self) -> tuple[Any, ...]:
        closed = no_media, _not_remote, self.reopen, None, self.is_remote
        return SourceFiles, (self.files, self.file_ids, *closed)


@dataclass
class RecordStream:
    """One source's records in sample order, read no further than they are consumed."""

    picks: Iterator[Pick]
    files: SourceFiles
    sampling: str  # For the report: how the order was drawn.
    in_order: Callable[[], Iterator[Record]]  # The same records, as their files hold them.
    notes: Notes = field(default_factory=Notes)  # They may grow during reading.
    # How many records there are, if that is cheap to find out.
    count: Callable[[], int | None] = field(default=lambda: None)
    # About how many there are, by what has been read so far. Asking reads nothing.
    estimate: Callable[[], int | None] = field(default=lambda: None)
    # The records at the positions that an order gives, each round read only when it is needed.
    at_positions: Callable[[Order], Iterator[Pick]] = field(default=_only_in_order)

    @functools.cached_property
    def records(self) -> Iterator[Record]:
        """The picks, each parsed here and now."""
        return parsed(self.picks)


def from_records(values: Sequence[Any], name: str, file_id: str | None = None) -> RecordStream:
    """A stream of records that are in memory, in their order. `input_ids` may be NumPy arrays.

    A record's position is hashed with `file_id`, or else with `name`. So `exclude` takes the
    records of two streams with one id for the same.
    """
    run = Parsed(
        [
            Record(0, index, f"{name} record {index + 1}", value, size=_size_of(value))
            for index, value in enumerate(values)
        ]
    )
    return RecordStream(
        picks_of(run),
        SourceFiles([name], [file_id or name]),
        "the first records, in order",
        lambda: parsed(picks_of(run)),
        count=lambda: len(values),
        estimate=lambda: len(values),
    )


def _size_of(value: Any) -> int:
    """About how many bytes a record has, by the lengths of its columns."""
    cells = value.values() if isinstance(value, dict) else [value]
    sized = (cell for cell in cells if isinstance(cell, (str, bytes, list)) or _is_numbers(cell))
    return sum(map(len, sized))
