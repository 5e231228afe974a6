"""The time to a first batch, on an idle server and on one that is building."""

import itertools
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import calibfeed
from benchmarks import builds, reference
from benchmarks.programs.stopwatch import token_rows
from benchmarks.results import Figure, Row
from benchmarks.run import Run

_PAUSE_SECONDS = 0.005


def measure(run: Run) -> Iterator[Row]:
    job, calls = builds.chats_job(run), run.size(500)
    seeds = itertools.count()
    idle, busy = [], []
    with run.scratch() as folder, builds.ready_server(folder) as server:
        client = calibfeed.Client(server.address)
        loader = client.prepare(calibfeed.Recipe(**job)).loader()
        rows = [row for batch in loader for row in token_rows(batch)]
        reference.check_sample(rows, job["source"], server.cache, job["num_samples"])

        def build_until(stop: threading.Event) -> None:
            while not stop.is_set():
                client.prepare(calibfeed.Recipe(**job | {"num_samples": None, "seed": next(seeds)}))

        for _ in range(run.repeats):
            idle.append(_percentile_99(loader, rows[0], calls))
            stop = threading.Event()
            with ThreadPoolExecutor(1) as thread:
                building = thread.submit(build_until, stop)
                try:
                    busy.append(_percentile_99(loader, rows[0], calls))
                finally:
                    stop.set()
                building.result()
    yield Row(
        "Time to the first batch, 99th percentile",
        Figure("during builds", "ms", busy),
        Figure("idle", "ms", idle),
        "at most",
        5,
    )


def _percentile_99(loader: Iterable[Any], first_row: str, calls: int) -> float:
    milliseconds = []
    for _ in range(calls):
        started = time.perf_counter()
        batches = iter(loader)
        batch = next(batches)
        milliseconds.append(1000 * (time.perf_counter() - started))
        del batches
        reference.expect(token_rows(batch) == [first_row], "calibfeed")
        time.sleep(_PAUSE_SECONDS)
    return float(np.percentile(milliseconds, 99))
