"""How a cold build's time and memory grow with its source and with its sample."""

import hashlib
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks import builds, reference
from benchmarks.processes import descendants, memory, program, together
from benchmarks.results import Figure, Row
from benchmarks.run import Run

_TIMES = 10


@dataclass(frozen=True)
class _Cost:
    seconds: float
    mebibytes: float


def measure(run: Run) -> Iterator[Row]:
    job = builds.chats_job(run)
    corpus, rows = job["source"], job["num_samples"]
    larger = _repeated(corpus, run.folder / "larger.jsonl")
    # A quick run's corpus is short.
    more_rows = rows * (2 if run.quick else _TIMES)
    base, more, longer, hashing = [], [], [], []
    for _ in range(run.repeats):
        base.append(_build(job, corpus, run))
        more.append(_build(job | {"num_samples": more_rows}, corpus, run))
        longer.append(_build(job | {"source": larger}, corpus, run))
        hashing.append(_hashing(larger) - _hashing(corpus))
    larger.unlink()

    def seconds(name: str, costs: list[_Cost]) -> Figure:
        return Figure(name, "s", [cost.seconds for cost in costs])

    def peak(name: str, costs: list[_Cost]) -> Figure:
        return Figure(name, "MiB", [cost.mebibytes for cost in costs])

    extra = Figure("10x", "s", [b.seconds - a.seconds for a, b in zip(base, longer, strict=True)])
    once = Figure("reading and hashing them once", "s", hashing)
    yield Row("A source 10x larger: memory", peak("10x", longer), peak("1x", base), "at most", 1.2)
    yield Row("A source 10x larger: time for the added bytes", extra, once, "at most", 1)
    yield Row("A sample 10x larger: time", seconds("10x", more), seconds("1x", base), "at most", 11)
    yield Row("A sample 10x larger: memory", peak("10x", more), peak("1x", base), "at most", 1.2)


def _build(job: builds.Job, corpus: Path, run: Run) -> _Cost:
    """On an embedded server, which reads in place. Memory is its own peak plus its worker's."""
    options = job | {"imports_apart": True, "load_tokenizer": True}
    with run.scratch() as folder, program("with_calibfeed", options, folder) as client:
        client.line("ready")
        for pid in descendants(client):
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # Forgets the peak so far.
        (timed,) = together([client])
        peak = sum(memory(pid, "VmHWM") for pid in descendants(client))
        reference.check_sample(timed.rows, corpus, folder / "client-cache", job["num_samples"])
        client.wait()
    return _Cost(timed.last, peak)


def _repeated(source: Path, target: Path) -> Path:
    with target.open("wb") as out:
        for _ in range(_TIMES):
            with source.open("rb") as part:
                shutil.copyfileobj(part, out)
    return target


def _hashing(path: Path) -> float:
    started, digest = time.perf_counter(), hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return time.perf_counter() - started
