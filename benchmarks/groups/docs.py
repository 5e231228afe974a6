"""Full rows from documents, beside auto-round."""

from collections.abc import Iterator

from benchmarks import builds, reference
from benchmarks.processes import alone, program
from benchmarks.results import Figure, Row
from benchmarks.run import Run

# Each takes most of a minute.
_MOST_PEER_REPEATS = 3


def measure(run: Run) -> Iterator[Row]:
    job = builds.docs_job(run)
    expected = reference.auto_round_rows(job["source"], job["num_samples"])
    cold, whole, peer_cold, peer_whole, bare = [], [], [], [], []
    for repeat in range(run.repeats):
        with run.scratch() as folder, builds.ready_server(folder) as server:
            cold.append(builds.new_client(job, server, folder).last)
        bare.append(builds.bare_steps(job, run))
        whole.append(builds.first_ever(job, run))
        if repeat < _MOST_PEER_REPEATS:
            with run.scratch() as folder:
                timed, seconds = alone(program("with_auto_round", job, folder, peer="auto-round"))
            reference.expect(timed.rows == expected, "auto-round")
            peer_cold.append(timed.last)
            peer_whole.append(seconds)
    for work, ours, theirs, bound in (
        ("Cold build, documents", cold, peer_cold, 75),
        ("First call ever, documents", whole, peer_whole, 1),
    ):
        yield Row(
            work, Figure("calibfeed", "s", ours), Figure("auto-round", "s", theirs), "faster", bound
        )
    least, peer = Figure("the bare steps", "s", bare), Figure("auto-round", "s", peer_cold)
    yield Row("Cold build, documents, by its bare steps alone", least, peer, "faster")
