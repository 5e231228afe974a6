"""Live tables: producers and readers beside TransferQueue, a reader's wait, and many parts."""

import contextlib
import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import calibfeed
from benchmarks import builds
from benchmarks.processes import Process, paused, program
from benchmarks.programs.exchange import IDS_BELOW, ROWS, rows_of
from benchmarks.programs.stopwatch import TOKENIZER
from benchmarks.results import Figure, Row
from benchmarks.run import ROOT, Run
from calibfeed_server.builds.live.examinations import EXAMINED_ROWS

# The ways of using calibfeed that are measured. The target is for the first.
_OUR_WAYS: dict[str, dict[str, Any]] = {
    "calibfeed": {},
    "with ids of 4 bytes": {"tokenizer": "HuggingFaceTB/SmolLM3-3B", "ids_below": 128_000},
    "with dynamic readers": {"layout": "dynamic"},
}
_RELAY, _PEER = "a bare relay of gRPC and the disk", "TransferQueue"
_TIMED_PUTS = 10
# Before and after its turn, a side has so long for its timers and its clearing up.
_SETTLING_SECONDS = 0.25


def measure(run: Run) -> Iterator[Row]:
    with run.scratch() as folder, builds.ready_server(folder) as server:
        usual = {"server": server.address, "tokenizer": TOKENIZER, "layout": "strided"}
        sides = {
            name: program("with_live_table", _job(run, f"way{number}") | usual | changes, folder)
            for number, (name, changes) in enumerate(_OUR_WAYS.items())
        }
        sides[_RELAY] = program("with_bare_relay", _job(run, "relay") | {"folder": folder}, folder)
        if not run.quick:
            sides[_PEER] = _transfer_queue(_job(run, "peer"), folder)
        rates = _rates(sides, server.process, run.repeats)
        client = calibfeed.Client(server.address)
        rows = [_waiting(client, run), _growing(client, run)]
    other = rates.pop(_PEER, None)
    yield Row("Two producers and two readers", rates.pop("calibfeed"), other, bound=5)
    yield from (Row("The same", figure, other) for figure in rates.values())
    yield from rows


def _job(run: Run, side: str) -> dict[str, Any]:
    """What `exchange` is to do. The first queue warms the side up."""
    queues = [f"{side}-queue-{number}" for number in range(1 + run.repeats)]
    return {"puts": run.size(100), "queues": queues, "ids_below": IDS_BELOW}


def _rates(sides: dict[str, Process], server: Process, repeats: int) -> dict[str, Figure]:
    """The sides take turns, a queue at a time, so that the machine's drift reaches them alike.

    Only one runs at a time. `server` belongs to calibfeed's sides.
    """
    rates: dict[str, list[float]] = {name: [] for name in sides}
    with contextlib.ExitStack() as stack:
        for side in [stack.enter_context(side) for side in sides.values()]:
            side.line("ready")
        for _ in range(1 + repeats):
            for name, side in sides.items():
                others = [other for other in sides.values() if other is not side]
                with paused(*others, *[server] * (name not in _OUR_WAYS)):
                    time.sleep(_SETTLING_SECONDS)
                    side.tell()
                    rates[name].append(float(side.line("rate ")) / 1e6)
                    side.line("ready")
                    time.sleep(_SETTLING_SECONDS)
        for side in sides.values():
            side.wait()
    return {name: Figure(name, "M tokens/s", own[1:]) for name, own in rates.items()}


def _transfer_queue(job: dict[str, Any], folder: Path) -> Process:
    python = ROOT / ".envs" / "transfer-queue" / "bin" / "python"
    command = [ROOT / "tests" / "ray" / "run", python, "-m"]
    command += ["benchmarks.programs.with_transfer_queue", json.dumps(job)]
    # Its default of 8 threads for torch in each process is meant for a larger machine.
    return Process(list(map(str, command)), folder, RAY_USAGE_STATS_ENABLED="0", TQ_NUM_THREADS="1")


def _waiting(client: calibfeed.Client, run: Run) -> Row:
    """Both times count from the start of the put."""
    writer, rows = client.writer("waiting", tokenizer=TOKENIZER), rows_of(0)
    batches = iter(client.dataset("waiting").loader(layout="strided", batch_size=ROWS))
    arrival, put = Figure("the reader has them", "ms", []), Figure("the put returns", "ms", [])
    with ThreadPoolExecutor(1) as reader:
        for _ in range(run.size(10 * _TIMED_PUTS)):
            read = reader.submit(lambda: (next(batches), time.perf_counter()))
            time.sleep(0.02)
            started = time.perf_counter()
            writer.put(rows)
            put.values.append(1000 * (time.perf_counter() - started))
            batch, arrived = read.result()
            arrival.values.append(1000 * (arrived - started))
            if not batch["input_ids"].equal(rows):
                raise AssertionError("The reader did not get the rows that were put.")
    return Row("A put's rows for a waiting reader", arrival, put, "at most", 2)


def _growing(client: calibfeed.Client, run: Run) -> Row:
    """Times puts into two tables, which take turns at going first. Untimed puts are tiny."""
    rows, many = rows_of(0), 20 if run.quick else 10_000

    def filled(name: str, parts: int) -> Any:
        writer = client.writer(name, tokenizer=TOKENIZER)
        # With fewer rows than these, a table's puts take the slower way through a worker.
        writer.put(rows[:1, :8].repeat(EXAMINED_ROWS, 1))
        for _ in range(parts - 1):
            writer.put(rows[:1, :8])
        return writer

    large = filled("many-parts", many)
    figures = Figure(f"{many:,} parts", "ms", []), Figure("10 parts", "ms", [])
    for repeat in range(2 * run.repeats):
        small = filled(f"few-parts-{repeat}", 10)
        pairs = list(zip((large, small), figures, strict=True))
        for _ in range(_TIMED_PUTS):
            for writer, figure in pairs[::-1] if repeat % 2 else pairs:
                started = time.perf_counter()
                writer.put(rows)
                figure.values.append(1000 * (time.perf_counter() - started))
    return Row("A put, by the size of its table", *figures, "at most", 1)
