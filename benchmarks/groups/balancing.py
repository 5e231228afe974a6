"""The arithmetic before the first batch of `layout="balanced"`, beside a loop over its rounds."""

import time
from collections.abc import Iterator

import numpy as np

from benchmarks import reference
from benchmarks.programs.stopwatch import SEQ_LEN
from benchmarks.results import Figure, Row
from benchmarks.run import Run
from calibfeed.contract.plan import Plan
from calibfeed_server.serving.shares import Indexes, arrange, static_share


def measure(run: Run) -> Iterator[Row]:
    lengths = np.random.default_rng(0).integers(1, SEQ_LEN + 1, run.size(2_000_000))
    for size in (2, 8):
        ours, plain = Figure("calibfeed", "s", []), Figure("a plain loop", "s", [])
        for _ in range(run.repeats):
            shares = []
            for figure, first_share in ((ours, _ours), (plain, _plain)):
                started = time.perf_counter()
                shares.append(first_share(lengths, size))
                figure.values.append(time.perf_counter() - started)
            reference.expect(np.array_equal(*shares), "calibfeed")
        yield Row(f"Balancing {len(lengths):,} rows over {size} shares", ours, plain, "faster", 3)


def _ours(lengths: Indexes, size: int) -> Indexes:
    plan = Plan(layout="balanced", dp_size=size)
    return static_share(arrange(lengths, plan, seed=0, epoch=0), lengths, plan).rows


def _plain(lengths: Indexes, size: int) -> Indexes:
    """Deals the rows from the longest down. In each round, the lightest share takes first."""
    longest_first = np.argsort(-lengths, kind="stable")
    owners, totals = np.empty_like(lengths), np.zeros(size, np.int64)
    for start in range(0, len(lengths), size):
        rows = longest_first[start : start + size]
        takers = np.argsort(totals, kind="stable")[: len(rows)]
        owners[rows] = takers
        totals[takers] += lengths[rows]
    return np.flatnonzero(owners == takers[0])
