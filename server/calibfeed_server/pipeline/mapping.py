"""The map: one chunk of records becomes samples, in any process and in any order."""

import dataclasses
import functools
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from calibfeed.contract.errors import CalibfeedError
from calibfeed_server.pipeline.attached import carried_media, holds_media
from calibfeed_server.pipeline.items import Dropped
from calibfeed_server.pipeline.plan import Chunk, Plan
from calibfeed_server.pipeline.records.hashing import record_hashes
from calibfeed_server.pipeline.report.examining import EXAMINED, Examiner
from calibfeed_server.pipeline.samples import Hasher, Samples
from calibfeed_server.pipeline.stages.base import ArrayStage, Context, MapStage
from calibfeed_server.pipeline.stages.encoding import Encode
from calibfeed_server.pipeline.stages.expanding import ExpandMedia
from calibfeed_server.pipeline.stages.fitting import Cut
from calibfeed_server.pipeline.stages.pairing import EncodePartners, has_tensors
from calibfeed_server.pipeline.stages.rendering import Render
from calibfeed_server.pipeline.stages.selecting import FilterRecords
from calibfeed_server.pipeline.stages.table import STAGES, usual_stages
from calibfeed_server.pipeline.text_records import text_samples
from calibfeed_server.pipeline.token_records import token_samples
from calibfeed_server.pipeline.tokenizer.encoder import TextEncoder
from calibfeed_server.pipeline.tokenizer.loaded import Tokenizer
from calibfeed_server.pipeline.tokenizer.templates import ChatTemplate
from calibfeed_server.sources.access import Access
from calibfeed_server.sources.batches import Batch
from calibfeed_server.sources.notes import Notes
from calibfeed_server.sources.portions import Portion, PortionName
from calibfeed_server.sources.records import MediaFile, Record, SourceFiles
from calibfeed_server.store.record_hashes import RecordSet

# The stages that the short cuts stand for. A chunk that has any other takes the long way.
_SHORTENED = [FilterRecords, Render, Encode, EncodePartners, ExpandMedia]


@dataclass(frozen=True)
class Mapped:
    """What became of each record of a chunk. It can be pickled, and names no file."""

    samples: Samples
    notes: Notes

    @property
    def records(self) -> int:
        return len(self.samples)

    @property
    def failed(self) -> bool:
        """Whether it holds an error. One may pass, as an outage does, so it is not to be stored."""
        return any(dropped.error for dropped in self.samples.about[~self.samples.live])

    @property
    def tokens(self) -> int:
        return len(self.samples.ids)

    @property
    def nbytes(self) -> int:
        """The size of its tokens and of a processor's tensors."""
        return self.samples.ids.nbytes + sum(map(len, self.samples.tensors()))


class Mapper:
    """Maps the chunks of one build. A chunk's result does not depend on those before it.

    A fault in the data is part of the result, and the fold raises it only if the table gets so far.
    """

    def __init__(
        self, plan: Plan, tokenizer: Tokenizer, place: tuple[Access, Path] | None = None
    ) -> None:
        """In another process than the plan's, `place` is its own access and scratch folder."""
        self.plan = plan
        recipe = plan.recipe
        template, encoder = ChatTemplate(tokenizer, recipe, plan.settings), TextEncoder(tokenizer)
        context = functools.partial(
            Context, recipe, plan.settings, tokenizer, template, encoder, plan.excluded, set()
        )
        self.examiner = Examiner(recipe, tokenizer)
        self._files = [_reopened(each.files, place) for each in plan.sources]
        self._carried: dict[tuple[int, str], MediaFile | None] = {}
        self.contexts = []
        for each, files in zip(plan.sources, self._files, strict=True):
            own = dataclasses.replace(files, find_media=functools.partial(self._find, files))
            self.contexts.append(
                context(each.source, own, each.fit, each.survey, each.skip, each.count)
            )
        kinds = [
            one.rules.stages(usual_stages(one.source, one.fit), one.source) for one in plan.sources
        ]
        if recipe.like:  # Its records are tokenized as the others are, but not cut or filtered.
            unmasked = dataclasses.replace(recipe, loss_mask=None)
            self.contexts[-1] = dataclasses.replace(
                self.contexts[-1], recipe=unmasked, excluded=RecordSet()
            )
            kinds[-1] = STAGES[: STAGES.index(Cut)]
        self.stages = [
            [kind(context) for kind in own]
            for own, context in zip(kinds, self.contexts, strict=True)
        ]

    def __call__(self, chunk: Chunk) -> Mapped:
        self._carried = dict(chunk.media or {})
        batch = chunk.records.loaded(self._files[chunk.source].fetch)
        samples = Samples.joined([self._samples(batch, chunk)])
        # If many records are dropped or skipped, the fold examines those that it lacks.
        if chunk.start < EXAMINED + EXAMINED // 4:
            samples = self.examiner.examine(samples)
        notes = Notes()
        for each in (chunk.notes, *(run.notes for run in batch.runs)):
            notes.update(each)
        return Mapped(samples, notes.since(Notes()))  # Sorted, as runs differ by who read them.

    def _samples(self, batch: Batch, chunk: Chunk) -> Samples:
        """What the stages of the map make of the chunk."""
        context, stages = self.contexts[chunk.source], self.stages[chunk.source]
        of_items = [stage for stage in stages if isinstance(stage, MapStage)]

        def fitted(samples: Samples) -> Samples:
            for stage in stages:
                samples = stage.apply(samples) if isinstance(stage, ArrayStage) else samples
            return samples

        short = not chunk.error and _allows_short_cuts(of_items, context)
        if short and (samples := token_samples(batch, context)):
            return fitted(samples)
        found = text_samples(batch, context) if short else None
        samples, hasher = found or _one_by_one(_records(batch, chunk.error), of_items, context)
        if context.excluded:
            return fitted(samples.with_hashes(hasher))
        return fitted(samples).with_hashes(hasher)

    def needs_local_files(self, chunk: Chunk) -> bool:
        """Whether mapping the chunk may open a file that only the server's machine has."""
        local_media = self._looks_for_media(chunk) and not self._files[chunk.source].is_remote
        return chunk.records.needs_local_files or local_media

    def self_contained(self, chunk: Chunk) -> Chunk:
        """The chunk with the bytes of all local files that it needs. Its result is the same."""
        if chunk.records.needs_local_files:
            chunk = dataclasses.replace(chunk, records=chunk.records.self_contained())
        return self.with_media(chunk) if self.needs_local_files(chunk) else chunk

    def with_media(self, chunk: Chunk) -> Chunk:
        """The chunk with the bytes of all media files that it names, wherever they lie."""
        if not self._looks_for_media(chunk):
            return chunk
        context = dataclasses.replace(self.contexts[chunk.source], stream=self._files[chunk.source])
        records = chunk.records.loaded(context.stream.fetch).records()
        return dataclasses.replace(chunk, media=carried_media(records, context))

    def portion(self, source: int, name: PortionName) -> Portion:
        """Reads a portion of a remote file, for a plan in another process."""
        context = self.contexts[source]
        assert context.stream.portions, "Only sources of files have portions."
        media = functools.partial(holds_media, context) if context.tokenizer.processor else None
        return context.stream.portions.read(name, context.tokenizer.reference.get_vocab, media)

    def _looks_for_media(self, chunk: Chunk) -> bool:
        return self.contexts[chunk.source].tokenizer.processor is not None and chunk.media is None

    def _find(self, files: SourceFiles, file: int, path: str) -> MediaFile | None:
        if (file, path) in self._carried:
            return self._carried[file, path]
        return files.find_media(file, path)


class Executor(Protocol):
    """Decides where and when the chunks of a build are mapped."""

    def map(self, mapper: Mapper, chunks: Iterator[Chunk]) -> Generator[Mapped, None, None]:
        """The result of each of one source's chunks, in order.

        It is called once for each source, and the generators are pulled in turn. They are closed
        when the table is full. It may read `chunks` ahead, on the thread that pulls it.
        """


class Inline:
    """Maps each chunk in this process, when the fold comes to it."""

    def map(self, mapper: Mapper, chunks: Iterator[Chunk]) -> Generator[Mapped, None, None]:
        yield from map(mapper, chunks)


def _reopened(files: SourceFiles, place: tuple[Access, Path] | None) -> SourceFiles:
    return files.reopen(*place) if place and files.reopen else files


def _allows_short_cuts(stages: Sequence[MapStage], context: Context) -> bool:
    """Whether the short cuts for tokens and for text may stand in for these stages."""
    source = context.source
    named = (source.text, source.messages, source.tools, source.system_prompt)
    return (
        list(map(type, stages)) == _SHORTENED
        and all(option is None for option in named)
        and not (source.filters or source.as_chat or source.prompt_only)
        and not context.tokenizer.processor
    )


def _one_by_one(
    records: Iterator[Record | Dropped], stages: Sequence[MapStage], context: Context
) -> tuple[Samples, Hasher]:
    """What the stages make of the records, one at a time, and what gives each one's hashes."""
    items = list(through(stages, list(records)))  # Parsing all first is a little faster.
    masked = context.recipe.loss_mask is not None
    samples = Samples.of(items, masked=masked, apart=has_tensors(context.recipe, context.tokenizer))
    return samples, lambda places: record_hashes([items[at].origin.key for at in places])


def _records(batch: Batch, error: CalibfeedError | None) -> Iterator[Record | Dropped]:
    """The parsed records, up to the first fault that ends the reading."""
    try:
        yield from batch.records()
    except CalibfeedError as raised:
        error = raised
    if error:
        yield Dropped("failed", error=error)


def through(stages: Sequence[MapStage], items: Iterable[Any]) -> Iterator[Any]:
    return functools.reduce(lambda stream, stage: stage(stream), stages, iter(items))
