"""The CPU time of many ranks that start one cold recipe together."""

import contextlib
from collections.abc import Iterator

from benchmarks import builds, reference
from benchmarks.processes import cpu_seconds, program, together
from benchmarks.results import Figure, Row
from benchmarks.run import Run


def measure(run: Run) -> Iterator[Row]:
    ranks = run.size(8)
    one, many = [], []
    for _ in range(run.repeats):
        one.append(_total_cpu(run, 1))
        many.append(_total_cpu(run, ranks))
    yield Row(
        "CPU time of server and ranks, cold chats",
        Figure(f"{ranks} ranks", "s", many),
        Figure("1 rank", "s", one),
        "at most",
        1.5,
    )


def _total_cpu(run: Run, ranks: int) -> float:
    job = builds.chats_job(run)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(run.scratch())
        server = stack.enter_context(builds.ready_server(folder))
        options = job | {"server": server.address, "imports_apart": True, "dp_size": ranks}
        programs = [
            stack.enter_context(program("with_calibfeed", options | {"dp_rank": rank}, folder))
            for rank in range(ranks)
        ]
        for each in programs:
            each.line("ready")
        before = cpu_seconds(server.process)
        results = together(programs)
        seconds = cpu_seconds(server.process) - before + sum(timed.cpu for timed in results)
        rows = [row for timed in results for row in timed.rows]
        reference.check_sample(rows, job["source"], server.cache, job["num_samples"])
    return seconds
