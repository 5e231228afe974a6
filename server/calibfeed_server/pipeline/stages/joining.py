"""`join=`: the plan makes one record of all of a source's, and `Windows` cuts rows from it."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from calibfeed_server.pipeline.items import BadRecord, Document, Dropped, Ids, Origin
from calibfeed_server.pipeline.records.columns import columns_of, is_blank
from calibfeed_server.pipeline.records.forms.table import FORMS
from calibfeed_server.pipeline.records.hashing import record_key
from calibfeed_server.pipeline.records.reader import RecordReader
from calibfeed_server.pipeline.samples import Fitted, Samples
from calibfeed_server.pipeline.stages.base import Context, MapStage
from calibfeed_server.pipeline.stages.fitting import no_room, unframed
from calibfeed_server.pipeline.stages.packing import Pack, Packer, framed
from calibfeed_server.pipeline.stages.rendering import checked_text
from calibfeed_server.pipeline.stages.selecting import FilterRecords
from calibfeed_server.runtime.permutation import derive, permutation
from calibfeed_server.sources.records import Record, RecordStream, as_picks
from calibfeed_server.sources.vocabulary import TEXT
from calibfeed_server.store.row_blocks import Lists, gathered

_TOKENS_AT_ONCE = 1 << 20


class Unwrap(MapStage):
    """The first stage where the plan has done the work of others. A record holds their result."""

    def apply(self, record: Record) -> Any:
        return record.value


def joined(stream: RecordStream, context: Context) -> RecordStream:
    """A stream of the records that are left out, and then of the text that the others make."""
    picks = as_picks(_joined(stream, context))
    return dataclasses.replace(stream, picks=picks, sampling="all records in order, as one text")


def _joined(stream: RecordStream, context: Context) -> Iterator[Record]:
    source, settings, between = context.source, context.settings, context.source.join or ""
    filtering, reading = FilterRecords(context), _ReadText(context)
    texts: list[str] = []
    first, size = None, 0
    for record in stream.in_order():
        if isinstance(text := next(reading(filtering(iter([record])))), Dropped):
            yield dataclasses.replace(record, value=text)
            continue
        first, size = first or record, size + len(text.encode()) + len(between.encode())
        settings.enforce("max_record_bytes", size, f"{source.label}, joined into one text,")
        texts.append(text)
    if first is not None:
        stream.notes.sentences[f"join= made one record of {len(texts):,}."] = None
        origin = Origin(first.file, first.index, source.label, "text", plain=True)
        whole = checked_text(between.join(texts), origin)
        origin.key = record_key(stream.files.file_ids[first.file], first.index, whole)
        yield dataclasses.replace(first, value=Document(origin, whole, framed=True), size=size)


class _ReadText(MapStage):
    """Gives a record's text as it is stored, also if that is empty or only white space."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._reader = RecordReader(context.source, context.survey, tuple(FORMS.values()))

    def apply(self, record: Record) -> str:
        if record.problem is not None:
            raise BadRecord(record.problem)
        columns = columns_of(record.value)
        _, text = self._reader.words(columns, named_alone=True)
        if not isinstance(text, str):
            raise BadRecord("join= takes plain text. Name this record's with text=")
        if is_blank(text):
            stored = columns.record.get(
                columns.find(self.context.source.text or TEXT), record.value
            )
            text = stored if isinstance(stored, str) and is_blank(stored) else ""
        return checked_text(text, Origin(record.file, record.index, record.where, "text"))


class Windows(Pack):
    """Cuts the one long sample into full rows that do not overlap, in a seeded order."""

    def packer(self) -> Packer:
        tokenizer = self.context.tokenizer
        return WindowPacker(self, tokenizer.prefix, tokenizer.suffix)

    def body(self, sample: Samples) -> Samples:
        """The part of the sample that rows are cut from."""
        return unframed(sample)

    def starts(self, tokens: int, width: int) -> Iterator[int]:
        """Where the rows start among so many tokens."""
        recipe, count = self.context.recipe, tokens // width
        key = derive(recipe.seed, "windows")
        order = permutation(count, key).tolist() if recipe.shuffle and count else range(count)
        return (place * width for place in order)


class WindowPacker(Packer):
    """Makes rows of spans of one sample, each between `prefix` and `suffix`."""

    def __init__(self, windows: Windows, prefix: Ids, suffix: Ids) -> None:
        self._windows, self._prefix, self._suffix = windows, prefix, suffix
        self._seq_len = windows.context.recipe.seq_len
        self._width = self._seq_len - len(prefix) - len(suffix)
        if self._width <= 0:
            raise no_room(self._seq_len, len(prefix) + len(suffix))
        self._sample: Samples | None = None
        self._starts: Iterator[int] = iter(())
        self._next: int | None = None
        self._in_a_row = np.zeros(0, bool)  # For each token, so that overlaps are counted once.

    @property
    def has_rows(self) -> bool:
        return self._next is not None

    def take(self, samples: Samples, wanted: int) -> tuple[Fitted, int]:
        if samples.live.any():
            samples = self._begin(samples)
        is_first, starts, used = not self._in_a_row.any(), list[int](), []
        most = min(wanted, _TOKENS_AT_ONCE // self._width + 1)
        while self._next is not None and len(starts) < most:
            span = self._in_a_row[self._next : self._next + self._width]
            starts.append(self._next)
            used.append(self._width - np.count_nonzero(span))
            span[:], self._next = True, next(self._starts, None)
        sample, rows = self._sample or samples, len(starts)
        pieces, ones = sample.take(np.zeros(rows, np.int64)), np.ones(rows, np.int64)
        places = pieces.facts["start"] + np.array(starts, np.int64)
        ids = gathered(sample.ids, places, ones * self._width)
        dropped = samples.take(~samples.live)
        fitted = Fitted(
            Lists(framed(ids, self._width, self._prefix, self._suffix), ones * self._seq_len),
            None,
            Lists(np.full(rows, self._seq_len, np.int32), ones),
            pieces,
            ones,
            np.array(used, np.int64),
            np.arange(rows) >= is_first,
            [None] * rows,
            dropped,
            np.zeros(len(dropped), np.int64),
        )
        return fitted, len(samples)

    def _begin(self, samples: Samples) -> Samples:
        """Takes up the live one of these samples, or drops it if it gives no row."""
        self._sample = self._windows.body(samples.take(samples.live))
        self._in_a_row = np.zeros(int(self._sample.sizes[0]), bool)
        self._starts = self._windows.starts(len(self._in_a_row), self._width)
        self._next = next(self._starts, None)
        return samples if self.has_rows else samples.drop(samples.live, Dropped("too_short"))
