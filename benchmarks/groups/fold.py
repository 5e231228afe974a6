"""The fold alone, which bounds any cluster, beside only writing and hashing the same bytes.

A real build's process also cuts the chunks, receives their results and writes a checkpoint.
`benchmarks.billion` times all of that.
"""

import contextlib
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

_DOCUMENTS = 10_000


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

    def fold(rows: int, folder: Path, spare_core: bool) -> float:
        recipe = Recipe(source, tokenizer=TOKENIZER, num_samples=rows, seq_len=SEQ_LEN, fit="pack")
        inputs = [Input(source, from_records(records, "documents"))]
        started = time.perf_counter()
        build_table(
            recipe,
            inputs,
            tokenizer,
            folder,
            settings,
            lambda *_: None,
            (),
            executor,
            lambda: spare_core,
        )
        return time.perf_counter() - started

    def checked(path: Path) -> memoryview:
        table, first = Table(path), tokenizer.encode([records[0]["text"]])[0][:SEQ_LEN]
        right = np.array_equal(table.input_ids[0][: len(first)], first)
        reference.expect(right and table.input_ids.lengths.sum() == rows * SEQ_LEN, "The fold")
        return memoryview(path.read_bytes())

    rows = run.size(32_768)
    millions = rows * SEQ_LEN / 1e6
    ours = {spare: Figure("calibfeed", "M tokens/s", []) for spare in (True, False)}
    theirs = Figure("writing and hashing", "M tokens/s", [])
    with run.scratch() as folder:
        fold(rows, folder, False)
        data = checked(folder / TABLE_FILE)
    for _ in range(run.repeats):
        for spare, figure in ours.items():
            with _warm_scratch(run, data) as folder:
                figure.values.append(millions / fold(rows, folder, spare))
                reference.expect(checked(folder / TABLE_FILE) == data, "The fold")
        with _warm_scratch(run, data) as folder:
            theirs.values.append(millions / _write_and_hash(data, folder / "copy"))
    work = "The fold alone, on packed tokens from memory, with a second core"
    yield Row(work, ours[True], theirs, bound=0.5)
    yield Row("The same without a second core to hash and write", ours[False], theirs)


@contextlib.contextmanager
def _warm_scratch(run: Run, data: memoryview) -> Iterator[Path]:
    """A folder for a side's file, just after one as large has been written and removed.

    In a virtual machine, memory that has long been free can take three times as long to write to.
    """
    with run.scratch() as folder:
        (folder / "earlier").write_bytes(data)
        (folder / "earlier").unlink()
        yield folder


def _write_and_hash(data: memoryview, path: Path) -> float:
    started, digest = time.perf_counter(), hashlib.sha256()
    with path.open("wb") as file:
        for start in range(0, len(data), MIB):
            file.write(data[start : start + MIB])
            digest.update(data[start : start + MIB])
    return time.perf_counter() - started
