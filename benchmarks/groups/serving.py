"""The rate from a built table into torch tensors, beside plainer ways."""

import contextlib
import itertools
import json
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import grpc
import numpy as np
from pyarrow import flight

import calibfeed
from benchmarks import plain_loaders as plain
from benchmarks import tables
from benchmarks.processes import program, server
from benchmarks.results import Figure, Row
from benchmarks.run import Run

FLIGHT = "Arrow Flight, int64 ids and int8 mask"
_TARGETS = {FLIGHT: 1, "datasets DataLoader": 4}
# A pass is short, so more of them cost little.
_ROUNDS = 3


@dataclass(frozen=True)
class _Side:
    name: str
    batches: Callable[[int], Iterable[Any]]
    rows: tables.Rows
    in_order: bool = True


def measure(run: Run) -> Iterator[Row]:
    warnings.filterwarnings("ignore", "Padding is")
    rows, unequal = (tables.random_rows(run.size(4096), equal=equal) for equal in (True, False))
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(run.scratch())
        address = stack.enter_context(server(folder)).address
        even, uneven = (
            calibfeed.Client(address).prepare(tables.prepare(each, address, folder))
            for each in (rows, unequal)
        )
        np.save(folder / "ids.npy", rows)
        others = stack.enter_context(program("plain_servers", {"ids": folder / "ids.npy"}, folder))
        ports = json.loads(others.line("ports "))
        arrow = stack.enter_context(flight.connect(("127.0.0.1", ports["flight"])))
        channel = stack.enter_context(grpc.insecure_channel(f"127.0.0.1:{ports['unary']}"))
        local = plain.save_dataset(np.stack(rows), folder / "dataset")

        ours = _Side("calibfeed", lambda size: even.loader(batch_size=size), rows)
        peers = [
            _Side(FLIGHT, lambda size: plain.from_flight(arrow, b"wide", size), rows),
            _Side("datasets DataLoader", lambda size: plain.from_dataset(local, size), rows),
            _Side("Arrow Flight, int32", lambda n: plain.from_flight(arrow, b"narrow", n), rows),
            _Side("bare socket, int32", lambda n: plain.from_socket(ports["socket"], n), rows),
        ]
        harder = [
            _Side("unequal rows", lambda size: uneven.loader(batch_size=size), unequal),
            _Side("shuffled", lambda n: even.loader(batch_size=n, order="shuffled"), rows, False),
        ]
        for batch_size in (1, 8, 64):
            rates = _rates([ours, *peers, *harder], batch_size, run)
            work = f"Serving at batch {batch_size}"
            for side in peers:
                yield Row(work, rates[ours.name], rates[side.name], bound=_TARGETS.get(side.name))
            for side in harder:
                yield Row(work, rates[side.name], rates[ours.name], bound=0.5)

        jobs = (f"job-{number}" for number in itertools.count())
        claiming = [
            _Side(
                "calibfeed",
                lambda n: even.loader(batch_size=n, layout="dynamic", job=next(jobs)),
                rows,
            ),
            _Side(
                "bare unary calls", lambda n: plain.from_unary_calls(channel, len(rows), n), rows
            ),
        ]
        dynamic, unary = _rates(claiming, 8, run).values()
        yield Row("The dynamic layout at batch 8", dynamic, unary, bound=0.5)


def _rates(sides: list[_Side], batch_size: int, run: Run) -> dict[str, Figure]:
    """The sides take turns, so that a slow moment of the machine falls on all."""
    rates = {side.name: Figure(side.name, "M tokens/s", []) for side in sides}
    for side in sides:
        tables.check(side.batches(batch_size), side.rows, side.name, in_order=side.in_order)
    for _, side in itertools.product(range(_ROUNDS * run.repeats), sides):
        rates[side.name].values.append(tables.rate(side.batches(batch_size), side.rows))
    return rates
