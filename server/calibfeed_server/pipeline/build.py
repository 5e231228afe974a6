"""From the records of a recipe's sources to its table and report: plan, map and fold."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from calibfeed.contract.recipe import Recipe
from calibfeed_server.pipeline import mixing
from calibfeed_server.pipeline.attached import holds_media
from calibfeed_server.pipeline.fold import Fold, Progress
from calibfeed_server.pipeline.like.pool import choose_like
from calibfeed_server.pipeline.mapping import Executor, Inline, Mapped, Mapper
from calibfeed_server.pipeline.plan import Input as Input
from calibfeed_server.pipeline.plan import chunks, make_plan
from calibfeed_server.pipeline.row_stream import RowStream
from calibfeed_server.pipeline.samples import Samples
from calibfeed_server.pipeline.stages.base import Context, FoldStage, RowRules
from calibfeed_server.pipeline.stages.joining import joined
from calibfeed_server.pipeline.stages.packing import Pack
from calibfeed_server.pipeline.stages.pairing import has_tensors
from calibfeed_server.pipeline.stages.table import usual_stages
from calibfeed_server.pipeline.tokenizer.decoding import TOKENIZER_FILE
from calibfeed_server.pipeline.tokenizer.loaded import Tokenizer
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.sources.notes import Notes
from calibfeed_server.sources.records import RecordStream
from calibfeed_server.store.record_hashes import Hashes, hashes_writer
from calibfeed_server.store.table import TABLE_FILE, TableWriter


@dataclass(frozen=True)
class Built:
    num_rows: int
    report: dict[str, Any]
    model: dict[str, Any]
    engine: str
    digest: str | None = None  # The SHA-256 of the table's file, once that is complete.


def build_table(
    recipe: Recipe,
    inputs: Sequence[Input],
    tokenizer: Tokenizer,
    folder: Path,
    settings: Settings,
    progress: Progress,
    excluded: Sequence[Hashes] = (),
    executor: Executor | None = None,
    has_spare_core: Callable[[], bool] = lambda: False,
) -> Built:
    """Writes the table into `folder`. There is an input for each of the recipe's `all_sources`.

    While `has_spare_core` says so, the table is hashed and written on a thread beside the fold.
    """
    masked, packed = recipe.loss_mask is not None, has_tensors(recipe, tokenizer)
    with (
        TableWriter(
            folder / TABLE_FILE,
            settings,
            loss_mask=masked,
            packed=packed,
            has_spare_core=has_spare_core,
        ) as writer,
        hashes_writer(folder) as write_hashes,
    ):
        built = build_rows(
            recipe,
            inputs,
            tokenizer,
            settings,
            Output(writer, write_hashes, folder),
            progress=progress,
            excluded=excluded,
            executor=executor,
        )
    if tokenizer.compressed:
        (folder / TOKENIZER_FILE).write_bytes(tokenizer.compressed)
    return dataclasses.replace(built, digest=writer.digest)


@dataclass(frozen=True)
class Output:
    """Where a build puts what it makes."""

    writer: TableWriter
    write_hashes: Callable[[bytes], object]  # Takes the hashes of the records kept, in order.
    scratch: Path | None = None  # The rows of a mix wait here.


def build_rows(
    recipe: Recipe,
    inputs: Sequence[Input],
    tokenizer: Tokenizer,
    settings: Settings,
    output: Output,
    *,
    progress: Progress = lambda kept, read, tokens: None,
    excluded: Sequence[Hashes] = (),
    executor: Executor | None = None,
    seen: set[bytes] | None = None,
    allow_empty: bool = False,
) -> Built:
    """Gives a recipe's rows and record hashes to `output`, and writes nothing else.

    `seen` holds the digests of samples that `dedupe` is to drop, and gains those of this build.
    Unless `allow_empty`, a build without any row is an error.
    """
    mapper = Mapper(make_plan(recipe, inputs, tokenizer.vocab_size, settings, excluded), tokenizer)
    seen = set() if seen is None else seen
    contexts = [dataclasses.replace(context, seen=seen) for context in mapper.contexts]
    inputs = list(map(as_read, inputs, contexts))
    notes = [Notes() for _ in inputs]
    with contextlib.ExitStack() as stack:
        mapped = []
        for number, (context, each) in enumerate(zip(contexts, inputs, strict=True)):
            rows = None if context.count is None else context.skip + context.count
            media = functools.partial(holds_media, context) if tokenizer.processor else None
            results = (executor or Inline()).map(mapper, chunks(number, each.stream, rows, media))
            stack.callback(results.close)
            mapped.append(_samples(results, each.stream, notes[number]))
        sources = range(len(inputs) - bool(recipe.like))
        streams = [_row_stream(mapped[at], contexts[at], inputs[at].rules) for at in sources]
        choice = None
        if recipe.like:
            choice = choose_like(contexts[-1], mapped[-1], contexts[:-1], streams, progress)
            contexts = choice.contexts
        opened = [inputs[at].stream for at in sources]
        fold = Fold(contexts, opened, mapper.examiner, output.write_hashes, progress)
        # All sources skip first, so that `dedupe` has seen what a table of `skip` rows holds.
        for at in sources:
            fold.skip(at, streams[at].take(contexts[at].skip))
        steps = choice.steps if choice else [streams[at].take(contexts[at].count) for at in sources]
        kept = [fold.keep(at, steps[at], allow_empty=allow_empty) for at in sources]
        for block in mixing.mix(kept, output.scratch, settings):
            output.writer.extend(block)
    num_rows = sum(tally.rows for tally in fold.tallies)
    if not (num_rows or allow_empty):
        raise max(fold.tallies, key=lambda tally: tally.read).shortage()
    report = fold.report(notes[: len(contexts)])
    if choice is not None:
        report |= {"like": choice.report, "findings": report["findings"] + choice.findings}
    progress(num_rows, report["rows_read"], report["tokens"])
    engines = sorted({engine for tally in fold.tallies for engine in tally.engines})
    return Built(num_rows, report, fold.model(), "+".join(engines))


def as_read(given: Input, context: Context) -> Input:
    """The input with the records that its stages take, where `join` or a `compat` makes others."""
    read = given.rules.records if given.source.join is None else joined
    return given._replace(stream=read(given.stream, context))


def _row_stream(mapped: Iterator[Samples], context: Context, rules: RowRules) -> RowStream:
    kinds = rules.stages(usual_stages(context.source, context.fit), context.source)
    stages = [kind(context) for kind in kinds if issubclass(kind, FoldStage)]
    [pack] = [kind(context) for kind in kinds if issubclass(kind, Pack)]
    return RowStream(mapped, stages, pack.packer(), rules.judge)


def _samples(results: Iterator[Mapped], stream: RecordStream, notes: Notes) -> Iterator[Samples]:
    """A source's samples. `notes` gains those of the chunks that are begun, and of no later one."""
    for mapped in results:
        notes.update(mapped.notes)
        yield mapped.samples
    notes.update(stream.notes)
