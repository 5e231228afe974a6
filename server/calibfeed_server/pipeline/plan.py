"""The plan: all that is settled about a build before its first chunk, and the chunks themselves.

Both follow from the recipe and the data alone, and the table does not depend on the chunks.
"""

import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from calibfeed.contract.errors import CalibfeedError
from calibfeed.contract.recipe import Recipe, Source
from calibfeed_server.pipeline import mixing
from calibfeed_server.pipeline.records.forms.base import Survey
from calibfeed_server.pipeline.stages.base import RowRules
from calibfeed_server.pipeline.survey import survey
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.sources.batches import Batch
from calibfeed_server.sources.notes import Notes
from calibfeed_server.sources.records import (
    MediaFile,
    Parsed,
    Pick,
    Record,
    RecordStream,
    SourceFiles,
)
from calibfeed_server.store.record_hashes import Hashes, RecordSet

# With the scales below, these bound the memory of a chunk.
CHUNK_RECORDS = 1024
CHUNK_BYTES = 512 * 1024
_LEAST_RECORDS = 8
# The first chunks show a build's cost, so they are small. To save the fold its steps, they grow by
# `CHUNK_BYTES` after every two chunks, up to this many times it.
_LATER_SCALE = 2
# Larger ones would be read too far beyond a sample, unless it is the whole source or has many rows.
_LARGE_BUILD_SCALE = 4
_MANY_ROWS = 16_384
# A chunk of rows that the map downloads may be so many times as large.
_MOST_REMOTE_SCALE = 64


class Input(NamedTuple):
    """One of a recipe's sources, opened."""

    source: Source
    stream: RecordStream
    rules: RowRules = RowRules()


@dataclass(frozen=True)
class SourcePlan:
    source: Source
    files: SourceFiles
    rules: RowRules
    fit: str
    survey: Survey
    skip: int  # Rows to leave out first.
    count: int | None  # Rows to give after those. None is all.


@dataclass(frozen=True)
class Plan:
    """With the tokenizer, this is all that a `Mapper` is made from. It can be pickled."""

    recipe: Recipe
    settings: Settings
    sources: tuple[SourcePlan, ...]  # One for each of the recipe's `all_sources`.
    excluded: RecordSet

    @property
    def needs_every_record(self) -> bool:
        """Whether the fold will come to every chunk, unless the build fails."""
        return self.recipe.like is None and all(each.count is None for each in self.sources)


@dataclass(frozen=True)
class Chunk:
    """Some records of one source that are mapped together. It can be pickled."""

    source: int  # Index into `Plan.sources`.
    number: int  # Its place among that source's chunks, from 0.
    start: int  # How many records come before it.
    records: Batch
    error: CalibfeedError | None  # What ended the reading after these records.
    notes: Notes  # Those that the plan made while it cut this chunk.
    total: int | None  # About how many records the source has, if there is any telling.
    has_media: bool = False
    # If it is self-contained: what each of its records' paths finds, by file and path.
    media: Mapping[tuple[int, str], MediaFile | None] | None = None

    def __len__(self) -> int:
        return len(self.records) + (self.error is not None)


def make_plan(
    recipe: Recipe,
    inputs: Sequence[Input],
    vocab_size: int,
    settings: Settings,
    excluded: Sequence[Hashes] = (),
) -> Plan:
    """There is an input for each of the recipe's `all_sources`."""
    sources = [each.source for each in (inputs[:-1] if recipe.like else inputs)]
    # With `like`, the pool takes as many rows as it needs from each source.
    counts = mixing.shares(sources, recipe.num_samples if recipe.like is None else None)
    skips = mixing.skips(sources, recipe.skip, counts)
    if recipe.like:
        skips, counts = [*skips, 0], [*counts, None]
    planned = []
    for (source, stream, rules), skip, count in zip(inputs, skips, counts, strict=True):
        fit, guessed = rules.fit(recipe, source), survey(source, stream, vocab_size)
        planned.append(SourcePlan(source, stream.files, rules, fit, guessed, skip, count))
    return Plan(recipe, settings, tuple(planned), RecordSet(excluded))


def chunks(
    source: int,
    stream: RecordStream,
    rows: int | None,
    holds_media: Callable[[Record], bool] | None = None,
) -> Iterator[Chunk]:
    """A chunk ends at as many records as `rows`, since they may do. Later ones grow by half.

    It also ends with a record that holds media, since one photo can become 68 MB.
    """
    read = number = remote_bytes = 0
    told, total = Notes(), None
    largest = _LARGE_BUILD_SCALE if rows is None or rows >= _MANY_ROWS else _LATER_SCALE
    while True:
        # Whoever maps remote rows reads their row groups from the start, so these chunks grow.
        scale = min(max(remote_bytes // (4 * CHUNK_BYTES), 1), _MOST_REMOTE_SCALE)
        most = sys.maxsize if rows is None else rows - read if read < rows else read // 2
        most = min(max(most, _LEAST_RECORDS), CHUNK_RECORDS * scale)
        most_bytes = CHUNK_BYTES * max(scale, min(1 + number // 2, largest))
        picks: list[Pick] = []
        size, error, has_media = 0, None, False
        try:
            for run, place in itertools.islice(stream.picks, most):
                if run.media is not None:
                    has_media = bool(run.media[place])
                elif holds_media:  # The record is parsed to find out, and is passed on that way.
                    record = run.record(place)
                    run, place, has_media = Parsed([record]), 0, holds_media(record)
                picks.append((run, place))
                if (size := size + int(run.sizes[place])) >= most_bytes or has_media:
                    break
            if has_media:
                stream.count()  # The fold will ask, and counting may make notes.
        except CalibfeedError as raised:
            error = raised
        if not (picks or error):
            return
        notes = stream.notes.since(told)
        told.update(notes)
        if number.bit_count() <= 1:  # Ever more rarely, as it looks at every file.
            total = stream.estimate()
        total = total and max(total, read + len(picks))
        chunk = Chunk(source, number, read, Batch.of(picks), error, notes, total, has_media)
        yield chunk
        if error:
            return
        read, number = read + len(chunk), number + 1
        remote_bytes += sum(int(run.sizes.sum()) for run in chunk.records.runs if run.is_remote)
