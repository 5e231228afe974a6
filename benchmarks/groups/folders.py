"""A cache hit on a folder of many small files, beside the least that can notice a change."""

import json
import os
import time
from collections.abc import Iterator
from pathlib import Path

import calibfeed
from benchmarks import reference
from benchmarks.processes import Server, server
from benchmarks.programs.stopwatch import TOKENIZER
from benchmarks.results import Figure, Row
from benchmarks.run import Run
from calibfeed.prepare.digests import SETTLE_SECONDS

# A hit costs the same whatever the files hold, and equal ones are uploaded once.
_TEXTS = 20


def measure(run: Run) -> Iterator[Row]:
    hits, stats = Figure("calibfeed", "s", []), Figure("one stat of each", "s", [])
    first_hits = Figure("calibfeed", "s", [])
    with run.scratch() as folder, server(folder) as started:
        paths = _write_files(folder / "data", 300 if run.quick else 50_000)
        time.sleep(SETTLE_SECONDS)  # A file that was just written is hashed on every call.
        # Without a shuffle, the builds, which are not timed, open only the first few files.
        recipe = calibfeed.Recipe(
            folder / "data", tokenizer=TOKENIZER, num_samples=16, shuffle=False
        )
        built = calibfeed.Client(started.address).prepare(recipe)

        def timed_hit(named: Server) -> float:
            began = time.perf_counter()
            table = calibfeed.Client(named.address).prepare(recipe)
            seconds = time.perf_counter() - began
            reference.expect(table.cache_hit and table.id == built.id, "calibfeed")
            return seconds

        for _ in range(run.repeats):
            began = time.perf_counter()
            for path in paths:
                os.stat(path)
            stats.values.append(time.perf_counter() - began)
            hits.values.append(timed_hit(started))
            with server(folder) as new_server:
                first_hits.values.append(timed_hit(new_server))
        Path(paths[-1]).write_text(json.dumps({"text": "Changed."}))
        reference.expect(
            calibfeed.Client(started.address).prepare(recipe).id != built.id, "calibfeed"
        )
    yield Row(f"A hit on a folder of {len(paths):,} files", hits, stats, "at most", 5)
    yield Row("The same as a new server's first call", first_hits, stats, "at most", 5)


def _write_files(folder: Path, count: int) -> list[str]:
    folder.mkdir()
    paths = [folder / f"part-{number:05}.jsonl" for number in range(count)]
    for number, path in enumerate(paths):
        path.write_text(json.dumps({"text": f"This is text number {number % _TEXTS}."}))
    return list(map(str, paths))
