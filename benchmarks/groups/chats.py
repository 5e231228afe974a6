"""Chats, cold and cached, beside the steps of llm-compressor's examples."""

from collections import defaultdict
from collections.abc import Iterator

from benchmarks import builds, reference
from benchmarks.processes import alone, program
from benchmarks.results import Figure, Row
from benchmarks.run import Run

_TARGETS = {"Cold build, chats": 8, "Cache hit, chats": 30, "First call ever, chats": 1}
_BATCHED = "the same with batched maps"
_PEERS = {"llm-compressor's way": False, _BATCHED: True}


def measure(run: Run) -> Iterator[Row]:
    job = builds.chats_job(run)
    seconds: dict[tuple[str, str], list[float]] = defaultdict(list)
    bare = Figure("the bare steps", "s", [])
    for _ in range(run.repeats):
        bare.values.append(builds.bare_steps(job, run))
        sides = {"calibfeed": _ours(job, run)}
        sides |= {name: _theirs(job, run, batched) for name, batched in _PEERS.items()}
        for side, values in sides.items():
            for work, value in zip(_TARGETS, values, strict=True):
                seconds[work, side].append(value)
    for work, bound in _TARGETS.items():
        ours = Figure("calibfeed", "s", seconds[work, "calibfeed"])
        for peer in _PEERS:
            yield Row(work, ours, Figure(peer, "s", seconds[work, peer]), "faster", bound)
    batched = Figure(_BATCHED, "s", seconds["Cold build, chats", _BATCHED])
    yield Row("Cold build, chats, by its bare steps alone", bare, batched, "faster")


def _ours(job: builds.Job, run: Run) -> tuple[float, float, float]:
    with run.scratch() as folder, builds.ready_server(folder) as server:
        cold, hit = (builds.new_client(job, server, folder) for _ in range(2))
    return cold.last, hit.first, builds.first_ever(job, run)


def _theirs(job: builds.Job, run: Run, batched: bool) -> tuple[float, float, float]:
    source, rows = job["source"], job["num_samples"]
    options = {"source": source, "num_samples": rows, "batched": batched}
    with run.scratch() as folder:
        (cold, whole), (hit, _) = (
            alone(program("with_llm_compressor", options, folder, peer="llm-compressor"))
            for _ in range(2)
        )
    expected = sorted(reference.encoded(source, range(rows)))
    reference.expect(sorted(cold.rows) == sorted(hit.rows) == expected, "llm-compressor's way")
    return cold.last, hit.first, whole
