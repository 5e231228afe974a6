"""Many short rows that are tokens already, beside reading them into Python's lists."""

import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import calibfeed
from benchmarks import builds, reference
from benchmarks.processes import program
from benchmarks.programs.stopwatch import SEED, TOKENIZER
from benchmarks.results import Figure, Row
from benchmarks.run import Run
from calibfeed_server.store.table import TABLE_FILE, Table

_IDS = 8


def measure(run: Run) -> Iterator[Row]:
    rows, source = run.size(100_000), run.folder / "ids.parquet"
    ids = np.random.default_rng(SEED).integers(100, 49_000, (rows, _IDS))
    pq.write_table(pa.table({"input_ids": ids.tolist()}), source)
    recipe = calibfeed.Recipe(source, tokenizer=TOKENIZER, num_samples=None)
    ours, theirs = [], []
    for _ in range(run.repeats):
        with (
            run.scratch() as folder,
            builds.ready_server(folder) as server,
            calibfeed.Client(server.address) as client,
        ):
            client.prepare(replace(recipe, num_samples=1))
            started = time.perf_counter()
            built = client.prepare(recipe)
            ours.append(time.perf_counter() - started)
            table = Table(server.cache / "tables" / built.id / TABLE_FILE)
            order = table.record_indexes.values[table.record_indexes.starts]
            found = table.input_ids.values[table.input_ids.starts[:, None] + np.arange(_IDS)]
            whole = np.array_equal(np.sort(order), np.arange(rows))
            reference.expect(whole and np.array_equal(found, ids[order]), "calibfeed")
        with program("with_pyarrow", {"source": source}, run.folder) as peer:
            seconds, listed = peer.line("listed ").split()
        reference.expect(int(listed) == rows, "pyarrow")
        theirs.append(float(seconds))
    yield Row(
        f"{rows:,} rows of {_IDS} ids from Parquet",
        Figure("calibfeed", "s", ours),
        Figure("read_table().to_pylist()", "s", theirs),
        "at most",
        5,
    )
