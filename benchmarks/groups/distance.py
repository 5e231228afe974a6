"""A dynamic pass over a slow link, by a caller that does no work."""

import itertools
from collections.abc import Iterator
from typing import Any

import calibfeed
from benchmarks import tables
from benchmarks.processes import program, server
from benchmarks.results import Figure, Row
from benchmarks.run import Run

_ROUND_TRIP = 0.03
_BATCH_SIZE = 8


def measure(run: Run) -> Iterator[Row]:
    rows = tables.random_rows(run.size(1024))
    jobs = (f"job-{number}" for number in itertools.count())
    # With `prefetch=0`, each call claims one batch.
    sides = {"calibfeed": None, "one batch a round trip": 0}
    rates = {name: Figure(name, "M tokens/s", []) for name in sides}
    with run.scratch() as folder, server(folder) as near:
        recipe = tables.prepare(rows, near.address, folder)
        link = {"port": int(near.address.rpartition(":")[2]), "round_trip": _ROUND_TRIP}
        with program("distant_link", link, folder) as relay:
            table = calibfeed.Client(f"127.0.0.1:{relay.line('port ')}").prepare(recipe)

            def loader(name: str) -> Any:
                return table.loader(
                    batch_size=_BATCH_SIZE, layout="dynamic", job=next(jobs), prefetch=sides[name]
                )

            for name in sides:
                tables.check(loader(name), rows, name)
            for _, name in itertools.product(range(run.repeats), sides):
                rates[name].values.append(tables.rate(loader(name), rows))
    ours, other = rates.values()
    yield Row("A dynamic pass over a 30 ms round trip", ours, other, bound=6)
