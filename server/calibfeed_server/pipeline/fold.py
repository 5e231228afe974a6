"""The fold: the mapped chunks of all sources, in order, become a table's rows and its report."""

import collections
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from calibfeed_server.pipeline.items import Dropped, Fitted
from calibfeed_server.pipeline.media.counting import MediaCounter
from calibfeed_server.pipeline.report.findings import Examiner
from calibfeed_server.pipeline.report.tally import Tally, totals
from calibfeed_server.pipeline.stages.base import Context
from calibfeed_server.sources.notes import Notes
from calibfeed_server.sources.records import RecordStream
from calibfeed_server.store.table import Row

_PROGRESS_SECONDS = 0.1

# Is told the rows kept and the records read.
Progress = Callable[[int, int], None]


class Fold:
    """Takes from each source the rows that it is to give, and counts all that it meets."""

    def __init__(
        self,
        contexts: Sequence[Context],
        streams: Sequence[RecordStream],
        progress: Progress,
        allow_empty: bool,
    ) -> None:
        self._allow_empty = allow_empty
        shared = contexts[0]
        self.tallies = [Tally(c.source, c.recipe, c.skip, c.count) for c in contexts]
        self._recipe, self._tokenizer = shared.recipe, shared.tokenizer
        self._streams = streams
        self._examiner = Examiner(shared.recipe, shared.tokenizer)
        self.record_hashes = bytearray()  # Of each record that is kept.
        self._progress = progress
        self._next_progress = 0.0
        processor = shared.tokenizer.processor
        self._media_counter = processor and MediaCounter(
            processor, shared.template, shared.recipe, shared.settings
        )

    def row_streams(self, fitted: Sequence[Iterator[Fitted | Dropped]]) -> list[Iterator[Row]]:
        streams = [t.sift(rows, self._tick) for t, rows in zip(self.tallies, fitted, strict=True)]
        # All sources skip first, so that `dedupe` has seen what a table of `skip` rows holds.
        for rows, tally in zip(streams, self.tallies, strict=True):
            for row in itertools.islice(rows, tally.skip):
                tally.leave_out(row)
        return [self._kept(index, rows) for index, rows in enumerate(streams)]

    def _kept(self, index: int, rows: Iterator[Fitted]) -> Iterator[Row]:
        tally = self.tallies[index]
        for row in itertools.islice(rows, tally.count):
            for sample in tally.keep(row):
                self.record_hashes += sample.origin.hashes
                self._examiner.examine(index, sample)
                if self._media_counter:
                    self._media_counter.count(
                        index, sample, functools.partial(self._expected, index)
                    )
            origins = [sample.origin for sample, _ in row.pieces]
            files, indexes = [o.file for o in origins], [o.index for o in origins]
            yield Row(
                row.ids, index, row.segments, files, indexes, row.mask, row.pieces[0][0].packed
            )
        if self._recipe.like is not None:
            collections.deque(rows, maxlen=0)  # The rest of the pool was read too, and is counted.
        least = int(not self._allow_empty) if tally.count is None else tally.count
        if tally.rows < least and not self._recipe.allow_fewer:
            raise tally.shortage()

    def _expected(self, index: int) -> int:
        """The rows that a source will give, or 0 if there is no telling."""
        tally, records = self.tallies[index], self._streams[index].count()
        if records is None:
            return 0 if self._recipe.allow_fewer else tally.count or 0
        unread = (records - tally.read) * tally.rows // (tally.read - tally.skip)
        return min(tally.rows + unread, tally.count or records)

    def model(self) -> dict[str, Any]:
        return self._tokenizer.model | (self._media_counter.model() if self._media_counter else {})

    def _tick(self) -> None:
        if (now := time.monotonic()) >= self._next_progress:
            self._next_progress = now + _PROGRESS_SECONDS
            self._progress(sum(t.rows for t in self.tallies), sum(t.read for t in self.tallies))

    def report(self, notes: Sequence[Notes]) -> dict[str, Any]:
        seq_len = self._recipe.seq_len
        sources = [
            {
                "name": tally.source.label,
                "files": list(stream.files.files),
                "sampling": stream.sampling,
                "notes": own.shown(),
                **tally.details(),
                **totals([tally], seq_len),
            }
            for stream, tally, own in zip(self._streams, self.tallies, notes, strict=True)
        ]
        guessed = sorted({name for own in notes for name in own.read_as_cp1252})
        findings = (
            self._examiner.findings(self.tallies, guessed)
            if any(t.rows for t in self.tallies)
            else []
        )
        return {**totals(self.tallies, seq_len), "findings": findings, "sources": sources}
