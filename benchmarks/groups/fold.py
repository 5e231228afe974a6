"""The fold alone, which bounds any cluster, beside only writing and hashing the same bytes."""

import hashlib
import itertools
import pickle
import time
from collections.abc import Generator, Iterator
from pathlib import Path

import numpy as np

from benchmarks import corpora, reference
from benchmarks.programs.stopwatch import SEQ_LEN, TOKENIZER
from benchmarks.results import Figure, Row
from benchmarks.run import Run
from calibfeed.contract.recipe import Recipe, Source
from calibfeed_server.pipeline.build import Input, build_table
from calibfeed_server.pipeline.mapping import Mapped, Mapper
from calibfeed_server.pipeline.plan import Chunk
from calibfeed_server.pipeline.tokenizer.loading import load_tokenizer
from calibfeed_server.runtime.settings import MIB, Settings
from calibfeed_server.sources.records import from_records
from calibfeed_server.store.table import TABLE_FILE, Table

_DOCUMENTS = 2000


class _Replay:
    """An executor that maps the chunks once, and then gives their pickles over and over."""

    def __init__(self) -> None:
        self._results: list[bytes] = []

    def map(self, mapper: Mapper, chunks: Iterator[Chunk]) -> Generator[Mapped, None, None]:
        if not self._results:
            self._results = [pickle.dumps(mapper(each), pickle.HIGHEST_PROTOCOL) for each in chunks]
        yield from map(pickle.loads, itertools.cycle(self._results))


def measure(run: Run) -> Iterator[Row]:
    settings, executor, source = Settings(), _Replay(), Source("documents")
    tokenizer = load_tokenizer(TOKENIZER, revision=None, trust_remote_code=False, settings=settings)
    records = corpora.read(run.corpus / corpora.DOCS)[: run.size(_DOCUMENTS)]

    def fold(rows: int, folder: Path) -> None:
        recipe = Recipe(source, tokenizer=TOKENIZER, num_samples=rows, seq_len=SEQ_LEN, fit="pack")
        inputs = [Input(source, from_records(records, "documents"))]
        build_table(recipe, inputs, tokenizer, folder, settings, lambda *_: None, (), executor)

    rows, ours, theirs = run.size(32_768), [], []
    with run.scratch() as folder:
        fold(_DOCUMENTS, folder)
    for _ in range(run.repeats):
        with run.scratch() as folder:
            started = time.perf_counter()
            fold(rows, folder)
            ours.append(rows * SEQ_LEN / (time.perf_counter() - started) / 1e6)
            table = Table(folder / TABLE_FILE)
            first = tokenizer.encode([records[0]["text"]])[0][:SEQ_LEN]
            right = np.array_equal(table.input_ids[0][: len(first)], first)
            reference.expect(right and table.input_ids.lengths.sum() == rows * SEQ_LEN, "The fold")
            data = memoryview((folder / TABLE_FILE).read_bytes())
        with run.scratch() as folder:
            theirs.append(rows * SEQ_LEN / _write_and_hash(data, folder / "copy") / 1e6)
    yield Row(
        "The fold alone, on packed tokens",
        Figure("calibfeed", "M tokens/s", ours),
        Figure("writing and hashing", "M tokens/s", theirs),
        bound=0.5,
    )


def _write_and_hash(data: memoryview, path: Path) -> float:
    started, digest = time.perf_counter(), hashlib.sha256()
    with path.open("wb") as file:
        for start in range(0, len(data), MIB):
            file.write(data[start : start + MIB])
            digest.update(data[start : start + MIB])
    return time.perf_counter() - started
