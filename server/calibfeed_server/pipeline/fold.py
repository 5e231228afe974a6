"""The fold: the mapped chunks of all sources, in order, become a table's rows and its report."""

import functools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from calibfeed.contract.wire.packed import PACKED
from calibfeed_server.pipeline.items import Sample
from calibfeed_server.pipeline.media.counting import MediaCounter
from calibfeed_server.pipeline.report.examining import Examiner
from calibfeed_server.pipeline.report.findings import Findings
from calibfeed_server.pipeline.report.tally import Tally, totals
from calibfeed_server.pipeline.samples import Fitted, Samples
from calibfeed_server.pipeline.stages.base import Context
from calibfeed_server.pipeline.stages.pairing import batching_of_partners, has_tensors
from calibfeed_server.sources.notes import Notes
from calibfeed_server.sources.records import RecordStream
from calibfeed_server.store.row_blocks import Lists, RowBlock

_PROGRESS_SECONDS = 0.1

# Is told the rows kept, the records read and the tokens kept.
Progress = Callable[[int, int, int], None]


class Fold:
    """Counts all that each source gives and drops, and passes on the rows of the table."""

    def __init__(
        self,
        contexts: Sequence[Context],
        streams: Sequence[RecordStream],
        examiner: Examiner,
        write_hashes: Callable[[bytes], object],
        progress: Progress,
    ) -> None:
        shared = contexts[0]
        self.tallies = [Tally(c.source, c.recipe, c.skip, c.count) for c in contexts]
        self._recipe, self._tokenizer = shared.recipe, shared.tokenizer
        self._streams = streams
        self._findings = Findings(shared.recipe, shared.tokenizer, examiner)
        self._write_hashes = write_hashes
        self._progress = progress
        self._next_progress = 0.0
        processor = shared.tokenizer.processor
        self._media_counter = processor and MediaCounter(
            processor, shared.template, shared.recipe, shared.settings
        )

    def skip(self, index: int, steps: Iterable[Fitted]) -> None:
        """Counts rows of one source that `skip` leaves out."""
        for rows in steps:
            self.tallies[index].add(rows.reject(rows.usable, "skipped"))
            self._tick()

    def keep(self, index: int, steps: Iterable[Fitted], *, allow_empty: bool) -> Iterator[RowBlock]:
        """The usable rows of one source. Raises at their end if they are too few."""
        tally = self.tallies[index]
        for rows in steps:
            fresh = tally.add(rows)
            self._tick()
            self._write_hashes(fresh.facts["hashes"].tobytes())
            self._findings.add(index, fresh)
            self._count_media(index, fresh)
            if (usable := rows.usable).any():
                block = self._block(index, rows)
                yield block if usable.all() else block.take(usable)
        least = int(not allow_empty) if tally.count is None else tally.count
        if tally.rows < least and not self._recipe.allow_fewer:
            raise tally.shortage()

    def _block(self, index: int, rows: Fitted) -> RowBlock:
        facts = rows.pieces.facts
        lists = {
            "input_ids": rows.ids,
            "segments": rows.segments,
            "record_files": Lists(facts["file"].copy(), rows.piece_counts),
            "record_indexes": Lists(facts["index"].copy(), rows.piece_counts),
        }
        if rows.mask is not None:
            lists["loss_mask"] = Lists(rows.mask, rows.ids.lengths)
        if has_tensors(self._recipe, self._tokenizer):
            firsts = rows.pieces.about[np.cumsum(rows.piece_counts) - rows.piece_counts]
            lists[PACKED] = Lists.of([traits.packed for traits in firsts], np.uint8)
        return RowBlock(lists, np.full(len(rows), index, np.int32))

    def _count_media(self, index: int, samples: Samples) -> None:
        if self._media_counter:
            for traits, ids in zip(samples.about, samples.each(), strict=True):
                sample = Sample(traits.origin, ids, None, len(ids), packed=traits.packed)
                self._media_counter.count(index, sample, functools.partial(self._expected, index))

    def _expected(self, index: int) -> int:
        """The rows that a source will give, or 0 if there is no telling."""
        tally, records = self.tallies[index], self._streams[index].count()
        if records is None:
            return 0 if self._recipe.allow_fewer else tally.count or 0
        unread = (records - tally.read) * tally.rows // (tally.read - tally.skip)
        return min(tally.rows + unread, tally.count or records)

    def model(self) -> dict[str, Any]:
        tokenizer, counter = self._tokenizer, self._media_counter
        tensors = counter.model() if counter else batching_of_partners(self._recipe, tokenizer)
        return (
            tokenizer.model | tensors | ({"encoder_decoder": True} if tokenizer.for_seq2seq else {})
        )

    def _tick(self) -> None:
        if (now := time.monotonic()) >= self._next_progress:
            self._next_progress = now + _PROGRESS_SECONDS
            counts = ((tally.rows, tally.read, tally.tokens) for tally in self.tallies)
            self._progress(*map(sum, zip(*counts, strict=True)))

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
        has_rows = any(tally.rows for tally in self.tallies)
        findings = self._findings.found(self.tallies, guessed) if has_rows else []
        return {**totals(self.tallies, seq_len), "findings": findings, "sources": sources}
