"""Has other machines read the remote files that can be read only from their start.

Whoever reads such a file cuts its records into portions, and keeps them for the map. The plan gets
only each portion's outline, from which it makes the same chunks as if it had read the file itself.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from calibfeed.contract.errors import CalibfeedError, Unavailable
from calibfeed_server.sources.batches import Batch
from calibfeed_server.sources.formats.base import Reader, Reading
from calibfeed_server.sources.formats.compression import HEAD_BYTES
from calibfeed_server.sources.formats.export_labels import Vocabulary
from calibfeed_server.sources.formats.table import open_reader
from calibfeed_server.sources.records import Fetch, Parsed, Pick, Positions, Record, Run
from calibfeed_server.sources.shard import Shard

# A portion ends at so many bytes.
PORTION_BYTES = 512 * 1024
# Each record counts for so many more, which bounds the number of short ones.
_RECORD_BYTES = 64
# Lost portions are asked for in no fixed order, so this many before the one asked for are kept.
_KEPT_BEHIND = 32
# The most that those take in all.
_KEPT_BYTES = 128 * 1024**2
_KEPT_READERS = 32

HoldsMedia = Callable[[Record], bool]


class PortionName(NamedTuple):
    """The portion with this `number`, in a stretch of a file's records from `start` to `stop`."""

    stretch: int  # It tells stretches apart, since a source may select the same records twice.
    file: int
    start: int
    stop: int | None
    number: int


@dataclass(frozen=True)
class Outline:
    """All that the plan needs to know of a portion."""

    sizes: Positions = field(default_factory=lambda: np.zeros(0, np.int64))
    media: NDArray[np.bool_] | None = None  # With a processor: which of the records hold any.
    notes: dict[int, list[str]] = field(default_factory=dict)  # By the place that they precede.
    estimate: float | None = None  # About how many records the file has.
    is_last: bool = True
    error: CalibfeedError | None = None  # What ended the reading after these records.


Portion = tuple[Outline, Run | None]
# Has a portion read elsewhere, and kept until the second argument is dropped. None if that failed.
ReadElsewhere = Callable[[PortionName, object], Outline | None]


@dataclass(eq=False)
class HeldRecords(Run):
    """Records by their places in a portion that is kept elsewhere."""

    portion: PortionName
    places: Positions
    indexes: Positions
    sizes: Positions
    # Reads the portion again, for a chunk that the plan's own process has to map.
    read_here: Callable[[], Run | None] | None
    media: NDArray[np.bool_] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return HeldRecords, (self.portion, self.places, self.indexes, self.sizes, None)

    @property
    def group(self) -> PortionName:
        return self.portion

    def record(self, place: int) -> Record:
        return self.gather([(self, np.array([place]))])._read().record(0)

    def gather(self, parts: Sequence[tuple["HeldRecords", Positions]]) -> "HeldRecords":
        at = np.concatenate([places for _, places in parts])  # A portion has only one such run.
        own = self.places[at], self.indexes[at], self.sizes[at]
        return HeldRecords(self.portion, *own, self.read_here)

    def loaded(self, fetch: Fetch) -> Run:
        try:
            return self._read()
        except CalibfeedError as error:  # It counts only if the table gets so far.
            return Parsed([error] * len(self.places))

    def among(self, portion: Run | None) -> Run:
        """These records, out of all that the portion has."""
        if portion is None or len(portion.sizes) <= self.places.max():
            raise Unavailable("A part of a remote file was lost, and could not be read again.")
        return portion.gather([(portion, self.places)])

    def _read(self) -> Run:
        assert self.read_here, "Another process is given the portions of its chunk."
        return self.among(self.read_here())


def held_runs(batch: Batch) -> list[HeldRecords]:
    return [run for run in batch.runs if isinstance(run, HeldRecords)]


def with_portions(batch: Batch, portions: Sequence[Run | None]) -> Batch:
    """The batch with its records in memory. There is a portion for each of its `held_runs`."""
    found = {run: run.among(own) for run, own in zip(held_runs(batch), portions, strict=True)}
    runs = (found[run] if isinstance(run, HeldRecords) else run for run in batch.runs)
    return Batch(tuple(runs), batch.order)


class Portions:
    """Reads the portions of one source's files, or has them read `elsewhere` once that is set."""

    def __init__(self, opened: Callable[[int], tuple[Shard, Reading]]) -> None:
        """`opened` takes a file's number."""
        self.elsewhere: ReadElsewhere | None = None
        self._opened = opened
        self._stretches = itertools.count()
        # Files that are being read, by the portion that each gives next.
        self._next: dict[PortionName, Iterator[Portion]] = {}
        self._last: dict[int, int] = {}  # The number of a stretch's last portion, once it is known.
        self._passed: LRUCache[PortionName, Portion] = LRUCache(_KEPT_BYTES, _size_of)
        self._readers: LRUCache[int, Reader] = LRUCache(_KEPT_READERS)

    def read(
        self,
        name: PortionName,
        vocabulary: Callable[[], Vocabulary] | None = None,
        holds_media: HoldsMedia | None = None,
    ) -> Portion:
        """One portion. Unless an earlier one was just read, its file is read from the start."""
        if name in self._passed:
            return self._passed.pop(name)
        if name.number > self._last.get(name.stretch, name.number):
            return Outline(), None
        earlier = (name._replace(number=number) for number in range(name.number, 0, -1))
        begun = next((each for each in earlier if each in self._next), name._replace(number=0))
        if (portions := self._next.pop(begun, None)) is None:
            reader = self._readers.get(name.file) or self._open(name.file, vocabulary)
            portions = _cut(reader, name.start, name.stop, holds_media)
        for number, (outline, records) in enumerate(portions, begun.number):
            if outline.is_last and not outline.error:  # An error may pass, and is not the end.
                self._last[name.stretch] = number
            elif not outline.is_last and number == name.number:
                self._next[name._replace(number=number + 1)] = portions
            if number == name.number:
                return outline, records
            if name.number - number <= _KEPT_BEHIND:
                self._passed[name._replace(number=number)] = outline, records
        return Outline(error=outline.error), None

    def _open(self, file: int, vocabulary: Callable[[], Vocabulary] | None) -> Reader:
        """A reader with notes of its own. One of several row groups is kept, for its footer."""
        shard, shared = self._opened(file)
        own = dataclasses.replace(shared, vocabulary=vocabulary)
        own.checked_labels = shared.checked_labels
        reader = open_reader(file, shard, own)
        if len(reader.entry_points()) > 1:
            self._readers[file] = reader
        return reader

    def sequence(self, reader: Reader, start: int, stop: int | None) -> Iterator[Pick]:
        """The picks of `reader.sequence`. They change to held records when there is a helper."""
        # A file's head has been downloaded already, to see what format it has.
        if reader.shard.size <= HEAD_BYTES:
            yield from reader.sequence(start, stop)
            return
        here = reader.sequence(start, stop)
        while self.elsewhere is None:
            if (pick := next(here, None)) is None:
                return
            yield pick
            start += 1
        del here
        yield from self._held(reader, self.elsewhere, start, stop)

    def _held(
        self, reader: Reader, elsewhere: ReadElsewhere, start: int, stop: int | None
    ) -> Iterator[Pick]:
        index, stretch = start, next(self._stretches)
        for number in itertools.count():
            name = PortionName(stretch, reader.number, start, stop, number)
            read_here = functools.cache(functools.partial(self._records, name))
            if (outline := elsewhere(name, read_here)) is None:
                yield from reader.sequence(index, stop)
                return
            reader.estimate_elsewhere = outline.estimate
            places = np.arange(count := len(outline.sizes))
            run = HeldRecords(name, places, places + index, outline.sizes, read_here, outline.media)
            for place in range(count + 1):
                for sentence in outline.notes.get(place, ()):
                    reader.reading.note(sentence)
                if place < count:
                    yield run, place
            if outline.error:
                raise outline.error
            if outline.is_last:
                return
            index += count

    def _records(self, name: PortionName) -> Run | None:
        return self.read(name)[1]


def _size_of(portion: Portion) -> int:
    sizes = portion[0].sizes
    return min(int(sizes.sum()) + _RECORD_BYTES * (len(sizes) + 1), _KEPT_BYTES)


def _cut(
    reader: Reader, start: int, stop: int | None, holds_media: HoldsMedia | None
) -> Iterator[Portion]:
    """The portions of these records. The last one may be empty, and only it may have an error."""
    picks: list[Pick] = []
    notes: dict[int, list[str]] = {}
    sentences, told, size = reader.reading.notes.sentences, 0, 0

    def tell() -> None:
        nonlocal told
        if len(sentences) > told:
            notes[len(picks)], told = list(sentences)[told:], len(sentences)

    def portion(is_last: bool, error: CalibfeedError | None = None) -> Portion:
        run = Batch.of(picks).runs[0] if picks else None
        sizes, media = np.array([own.sizes[place] for own, place in picks], np.int64), None
        if run and holds_media:
            media = _find_media(run, sizes, holds_media)
        return Outline(sizes, media, notes, reader.estimate(), is_last, error), run

    error = None
    try:
        for run, place in reader.sequence(start, stop):
            # Runs of two classes cannot be gathered into one.
            if picks and (size >= PORTION_BYTES or type(run) is not type(picks[0][0])):
                yield portion(is_last=False)
                picks, notes, size = [], {}, 0
            tell()
            picks.append((run, place))
            size += int(run.sizes[place]) + _RECORD_BYTES
    except CalibfeedError as raised:
        error = raised
    tell()
    yield portion(is_last=True, error=error)


def _find_media(run: Run, sizes: Positions, holds_media: HoldsMedia) -> NDArray[np.bool_]:
    """Which records hold media. `sizes` become those of the parsed records, as in the plan."""
    media = np.zeros(len(sizes), bool)
    for place in range(len(sizes)):
        with contextlib.suppress(CalibfeedError):  # The map raises it, in the record's turn.
            record = run.record(place)
            sizes[place], media[place] = record.size, holds_media(record)
    return media
