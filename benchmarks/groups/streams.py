"""Many ranks at once, each on a connection of its own, and what each costs the server."""

import asyncio
import contextlib
import resource
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

import calibfeed
from benchmarks import reference, tables
from benchmarks.processes import Server, cpu_seconds, memory, server
from benchmarks.results import Figure, Row
from benchmarks.run import Run
from calibfeed.v1 import dataset_pb2

# Each stream reads one of so many shares, which is enough to fill gRPC's window.
_SHARES = 4


def measure(run: Run) -> Iterator[Row]:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    rows, streams = tables.random_rows(run.size(4096)), run.size(256)
    found: dict[str, list[float]] = defaultdict(list)
    with run.scratch() as folder:
        with server(folder) as building:
            recipe = tables.prepare(rows, building.address, folder)
        for _ in range(run.repeats):
            # A new server, since one that has freed memory would not need more.
            with server(folder) as named:
                for name, value in asyncio.run(_once(named, recipe, rows, streams)).items():
                    found[name].append(value)

    def figure(name: str, unit: str) -> Figure:
        return Figure(name, unit, found[name])

    many, one = figure("many streams", "M tokens/s"), figure("one stream", "M tokens/s")
    yield Row(f"{streams} streams at once", many, one, bound=0.7)
    yield Row("Server memory", figure("a stalled stream", "MiB"), None, "at most", 1)
    yield Row("Server memory", figure("an idle connection", "MiB"))
    yield Row("Server CPU time", figure("a million tokens", "ms"))
    yield Row("Server CPU time", figure("a rank that prepares and reads one row", "ms"))


async def _once(
    named: Server, recipe: calibfeed.Recipe, rows: tables.Rows, streams: int
) -> dict[str, float]:
    dataset = await calibfeed.AsyncClient(named.address).prepare(recipe)
    whole = dataset.loader(batch_size=8)
    tables.check([batch async for batch in whole], rows, "calibfeed")
    found = {
        "an idle connection": await _idle_connections(named, dataset, 4 * streams),
        "a stalled stream": await _stalled_streams(named, dataset, streams),
        "a rank that prepares and reads one row": _arrivals(named, recipe, rows, streams),
        "one stream": float(np.median([await _rate([(whole, rows)]) for _ in range(9)])),
    }
    size = len(rows) // _SHARES
    shares = [
        (dataset.loader(batch_size=8, dp_rank=n, dp_size=_SHARES), rows[n * size : (n + 1) * size])
        for n in range(_SHARES)
    ]
    before = cpu_seconds(named.process)
    found["many streams"] = await _rate([shares[n % _SHARES] for n in range(streams)])
    millions = streams * size * len(rows[0]) / 1e6
    return found | {"a million tokens": 1000 * (cpu_seconds(named.process) - before) / millions}


async def _rate(shares: list[tuple[Any, tables.Rows]]) -> float:
    async def read(loader: Any, rows: tables.Rows) -> int:
        firsts = [batch["input_ids"].numpy()[:, 0].tolist() async for batch in loader]
        got = [token for batch in firsts for token in batch]
        reference.expect(got == [row.item(0) for row in rows], "calibfeed")
        return len(got) * len(rows[0])

    started = time.perf_counter()
    tokens = await asyncio.gather(*(read(*share) for share in shares))
    return sum(tokens) / (time.perf_counter() - started) / 1e6


async def _idle_connections(named: Server, dataset: Any, count: int) -> float:
    before = _private_memory(named)
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(count):
            stub = await stack.enter_async_context(dataset.feed.connection.async_stub())
            await stub.GetDataset(dataset_pb2.GetDatasetRequest(id=dataset.id))
        return (_private_memory(named) - before) / count


async def _stalled_streams(named: Server, dataset: Any, count: int) -> float:
    """With its connection. Each has taken one batch, and the server has nothing more to do."""
    before = _private_memory(named)
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(count):
            batches = aiter(dataset.loader(batch_size=8))
            await anext(await stack.enter_async_context(contextlib.aclosing(batches)))
        used = 0.0
        while (now := cpu_seconds(named.process)) > used + 0.005:
            used = now
            await asyncio.sleep(0.2)
        return (_private_memory(named) - before) / count


def _arrivals(named: Server, recipe: calibfeed.Recipe, rows: tables.Rows, count: int) -> float:
    """All that a rank costs apart from its tokens: a connection, a cache hit and a Fetch."""
    before = cpu_seconds(named.process)
    for rank in range(count):
        with calibfeed.Client(named.address) as client:
            loader = client.prepare(recipe).numpy(dp_rank=rank, dp_size=len(rows))
            tables.check(loader, [rows[rank]], "calibfeed")
    return 1000 * (cpu_seconds(named.process) - before) / count


def _private_memory(named: Server) -> float:
    return memory(named.process.pid, "RssAnon")
