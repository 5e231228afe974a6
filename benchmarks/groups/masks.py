"""Chats with assistant masks, beside the same chats without."""

import time
from collections.abc import Iterator
from dataclasses import replace

import calibfeed
from benchmarks import builds, corpora, reference
from benchmarks.programs.stopwatch import SEQ_LEN, TOKENIZER
from benchmarks.results import Figure, Row
from benchmarks.run import Run
from calibfeed_server.store.table import TABLE_FILE, Table


def measure(run: Run) -> Iterator[Row]:
    rows, source = run.size(1024), run.corpus / corpora.CHATS
    plain = calibfeed.Recipe(source, tokenizer=TOKENIZER, num_samples=rows, seq_len=SEQ_LEN)
    seconds: dict[bool, list[float]] = {True: [], False: []}
    for _ in range(run.repeats):
        for masked, values in seconds.items():
            values.append(_build(replace(plain, loss_mask="assistant" if masked else None), run))
    ours, other = Figure("with masks", "s", seconds[True]), Figure("without", "s", seconds[False])
    yield Row(f"{rows:,} chats with assistant masks", ours, other, "at most", 2.5)


def _build(recipe: calibfeed.Recipe, run: Run) -> float:
    """The seconds of a cold build on a new server that has the file. Its rows are checked."""
    with (
        run.scratch() as folder,
        builds.ready_server(folder) as server,
        calibfeed.Client(server.address) as client,
    ):
        client.prepare(replace(recipe, num_samples=1, loss_mask=None))
        started = time.perf_counter()
        built = client.prepare(recipe)
        seconds = time.perf_counter() - started
        table = Table(server.cache / "tables" / built.id / TABLE_FILE)
        reference.expect(table.num_rows == recipe.num_samples, "calibfeed")
        reference.check_chats(table, run.corpus / corpora.CHATS, masked=bool(recipe.loss_mask))
        return seconds
