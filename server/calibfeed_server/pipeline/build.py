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
from calibfeed_server.pipeline.items import Dropped, Sample
from calibfeed_server.pipeline.like.pool import choose_like
from calibfeed_server.pipeline.mapping import Executor, Inline, Mapped, Mapper, through
from calibfeed_server.pipeline.plan import Input as Input
from calibfeed_server.pipeline.plan import chunks, make_plan
from calibfeed_server.pipeline.stages.base import MapStage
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


def build_table(
    recipe: Recipe,
    inputs: Sequence[Input],
    tokenizer: Tokenizer,
    folder: Path,
    settings: Settings,
    progress: Progress,
    excluded: Sequence[Hashes] = (),
    executor: Executor | None = None,
) -> Built:
    """Writes the table into `folder`. There is an input for each of the recipe's `all_sources`."""
    masked, packed = recipe.loss_mask is not None, tokenizer.processor is not None
    with (
        TableWriter(folder / TABLE_FILE, settings, loss_mask=masked, packed=packed) as writer,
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
    return built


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
    progress: Progress = lambda kept, read: None,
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
    notes = [Notes() for _ in inputs]
    with contextlib.ExitStack() as stack:
        fitted = []
        for number, (context, each) in enumerate(zip(contexts, inputs, strict=True)):
            rows = None if context.count is None else context.skip + context.count
            media = functools.partial(holds_media, context) if tokenizer.processor else None
            results = (executor or Inline()).map(mapper, chunks(number, each.stream, rows, media))
            stack.callback(results.close)
            kinds = [type(s) for s in mapper.stages[number] if not isinstance(s, MapStage)]
            items = _items(results, each.stream, notes[number])
            fitted.append(through([kind(context) for kind in kinds], items))
        choice = None
        if recipe.like:
            choice = choose_like(contexts[-1], fitted[-1], contexts[:-1], fitted[:-1], progress)
            contexts, fitted = choice.contexts, choice.fitted
        streams = [each.stream for each in inputs[: len(contexts)]]
        fold = Fold(contexts, streams, progress, allow_empty)
        for row in mixing.mix(fold.row_streams(fitted), output.scratch, settings):
            output.writer.append(row)
    num_rows = sum(tally.rows for tally in fold.tallies)
    if not (num_rows or allow_empty):
        raise max(fold.tallies, key=lambda tally: tally.read).shortage()
    output.write_hashes(bytes(fold.record_hashes))
    report = fold.report(notes[: len(contexts)])
    if choice is not None:
        report |= {"like": choice.report, "findings": report["findings"] + choice.findings}
    progress(num_rows, report["rows_read"])
    engines = sorted({engine for tally in fold.tallies for engine in tally.engines})
    return Built(num_rows, report, fold.model(), "+".join(engines))


def _items(
    results: Iterator[Mapped], stream: RecordStream, notes: Notes
) -> Iterator[Sample | Dropped]:
    """A source's samples. `notes` gains those of the chunks that are begun, and of no later one."""
    for mapped in results:
        notes.update(mapped.notes)
        yield from mapped.items
    notes.update(stream.notes)
