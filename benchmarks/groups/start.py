"""Whole processes, beside one that only imports what any such server must."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import builds, reference
from benchmarks.processes import Process, alone, program, server
from benchmarks.results import Figure, Row
from benchmarks.run import Run
from calibfeed_server import health

_IMPORTS = "import grpc, pyarrow, numpy"
# These are short, so more of them cost little.
_ROUNDS = 3


def measure(run: Run) -> Iterator[Row]:
    job = builds.chats_job(run) | {"num_samples": 16}
    floor, healthy, hits = [], [], []
    with run.scratch() as folder:
        _embedded(job, folder)
        for _ in range(_ROUNDS * run.repeats):
            with Process([sys.executable, "-c", _IMPORTS], folder) as process:
                floor.append(process.wait())
            healthy.append(_until_healthy(folder))
            hits.append(_embedded(job, folder))
    imports = Figure(_IMPORTS, "s", floor)
    yield Row(
        "Server start until healthy", Figure("calibfeed", "s", healthy), imports, "at most", 2
    )
    yield Row(
        "Embedded cache hit, new process", Figure("calibfeed", "s", hits), imports, "at most", 2
    )


def _until_healthy(folder: Path) -> float:
    with server(folder) as started:
        if problem := health.check(started.address, tls=False):
            raise RuntimeError(problem)
        return time.perf_counter() - started.process.started


def _embedded(job: builds.Job, folder: Path) -> float:
    timed, seconds = alone(program("with_numpy", job, folder))
    reference.check_sample(timed.rows, job["source"], folder / "client-cache", job["num_samples"])
    return seconds
