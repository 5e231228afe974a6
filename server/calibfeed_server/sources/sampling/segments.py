"""From the files of a split and its slice to ranges of records in single files."""

from collections.abc import Sequence
from dataclasses import dataclass

from calibfeed_server.sources.formats.base import Reader, Reading
from calibfeed_server.sources.formats.table import open_reader
from calibfeed_server.sources.sampling.splits import Slice
from calibfeed_server.sources.shard import Shard


@dataclass
class DataFile:
    """A file that is not touched until its records are needed."""

    number: int
    shard: Shard
    reading: Reading
    _reader: Reader | None = None

    # Not a cached_property: before Python 3.12, all files would wait on its one lock.
    @property
    def reader(self) -> Reader:
        if self._reader is None:
            self._reader = open_reader(self.number, self.shard, self.reading)
        return self._reader


@dataclass(frozen=True)
class Segment:
    """A range of one file's records."""

    file: DataFile
    start: int = 0
    stop: int | None = None  # None: to the end of the file, which has not been counted.

    def size(self) -> int:
        return (self.file.reader.count() if self.stop is None else self.stop) - self.start


def estimate(segments: Sequence[Segment]) -> int | None:
    """About how many records there are, if files not yet opened are like those that have been."""
    records = known_bytes = unknown_bytes = counted = 0.0
    for segment in segments:
        file, reader = segment.file, segment.file._reader
        if segment.stop is not None:
            counted += segment.size()
        elif reader and (own := reader.estimate_elsewhere or reader.estimate()) is not None:
            records, known_bytes = records + own, known_bytes + file.shard.stored_bytes()
            counted -= segment.start
        else:
            unknown_bytes += file.shard.stored_bytes()
    if unknown_bytes and not known_bytes:
        return None
    return round(counted + records * (1 + unknown_bytes / max(known_bytes, 1)))


def cut(files: Sequence[DataFile], rows: Slice) -> list[Segment]:
    """The parts of `files` that hold the slice `rows`. They are counted no further than needed."""
    start, stop = rows.start or 0, rows.stop
    if rows.needs_total:
        start, stop = rows.bounds(sum(file.reader.count() for file in files))
    segments = []
    for file in files:
        if stop is None and start == 0:
            segments.append(Segment(file))
            continue
        if stop is not None and stop <= start:
            break
        count = file.reader.count(start + 1 if stop is None else stop)
        if start < count:
            segments.append(Segment(file, start, None if stop is None else min(stop, count)))
        start = max(start - count, 0)
        stop = None if stop is None else stop - count
    return segments
