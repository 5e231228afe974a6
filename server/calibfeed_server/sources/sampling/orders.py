"""The orders in which a source's records are read. None depends on how many are consumed."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from calibfeed_server.runtime.permutation import derive, draws, permutation
from calibfeed_server.sources.records import Order, Pick, Positions
from calibfeed_server.sources.sampling.segments import Segment

# Dataset ids depend on these two, as they decide which rows of a remote source are chosen.
LANES = 16
WINDOW = 128

_THREADS = 8
_DRAWS_AT_ONCE = 1 << 15
_PICKS_AT_ONCE = 4096
# Each round is a pass over the source, so rounds grow to a share of it, which bounds their number.
_LARGE_ROUND = 1 << 18
_MOST_FULL_ROUNDS = 16

T = TypeVar("T")


def in_order(segments: Sequence[Segment]) -> Iterator[Pick]:
    for segment in segments:
        yield from segment.file.reader.sequence(segment.start, segment.stop)


def named_in_order(segments: Sequence[Segment]) -> Iterator[Pick]:
    """Like `in_order`, but remote rows may be left for the map to read."""
    for segment in segments:
        yield from segment.file.reader.named(segment.start, segment.stop)


def uniform(segments: Sequence[Segment], seed: int, expected: int) -> Iterator[Pick]:
    """All records in a seeded order. `expected` only sizes the first round of reading."""
    key = derive(seed, "records")
    return at_positions(segments, lambda total: lazy_permutation(total, key, expected))


def lazy_permutation(count: int, key: int, first_round: int) -> Iterator[Positions]:
    """`permutation(count, key)` in growing rounds, so that memory follows what is consumed."""
    low, size = 0, max(first_round, 1)
    while count and low < 2**64:
        size = min(size, max(_LARGE_ROUND, count // _MOST_FULL_ROUNDS))
        high = min(low + size * 2**64 // count + 1, 2**64)
        positions, values = [], []
        for start in range(0, count, _DRAWS_AT_ONCE):
            block = draws(min(_DRAWS_AT_ONCE, count - start), key, start)
            inside = np.flatnonzero((block >= np.uint64(low)) & (block <= np.uint64(high - 1)))
            positions.append(inside + start)
            values.append(block[inside])
        yield np.concatenate(positions)[np.argsort(np.concatenate(values))]
        low, size = high, size * 4


def at_positions(segments: Sequence[Segment], order: Order) -> Iterator[Pick]:
    """The records at the positions that `order` gives, in rounds, for the number of records.

    Each file is asked once a round for all its records, since a columnar one must be decoded anew.
    """
    starts = np.cumsum([0, *(segment.size() for segment in segments)])
    shifts = np.array([segment.start for segment in segments], np.int64) - starts[:-1]
    for positions in order(int(starts[-1])):
        ascending = np.sort(positions)
        runs = [
            run
            for at, own in enumerate(np.split(ascending, ascending.searchsorted(starts[1:-1])))
            if len(own)
            for run in segments[at].file.reader.pick(own + shifts[at])
        ]
        firsts = np.cumsum([0, *(len(run.sizes) for run in runs)])
        for start in range(0, len(positions), _PICKS_AT_ONCE):
            ranks = ascending.searchsorted(positions[start : start + _PICKS_AT_ONCE])
            owners = firsts.searchsorted(ranks, side="right") - 1
            places = (ranks - firsts[owners]).tolist()
            yield from zip(map(runs.__getitem__, owners.tolist()), places, strict=True)


def by_shard(segments: Sequence[Segment], seed: int) -> Iterator[Pick]:
    """Takes records in turn from `LANES` row groups or file prefixes, of different shards."""
    shards = permutation(len(segments), derive(seed, "shards")).tolist()
    runs = _in_turn((_runs(segments[at], derive(seed, "shard", at)) for at in shards), len(shards))
    # The first requests go out together, as a sample's time is mostly their latency.
    with ThreadPoolExecutor(_THREADS) as pool:
        first_files = {segments[at].file.number: segments[at].file for at in shards[:LANES]}
        list(pool.map(lambda file: file.reader.entry_points(), first_files.values()))
        started = list(pool.map(_started, itertools.islice(runs, LANES)))
    yield from _in_turn(itertools.chain(started, runs), LANES)


def _started(records: Iterator[Pick]) -> Iterator[Pick]:
    """The same records, of which the first has been read already."""
    first = list(itertools.islice(records, 1))
    return itertools.chain(first, records)


def _runs(segment: Segment, key: int) -> Iterator[Iterator[Pick]]:
    """The segment's row groups in a seeded order, each shuffled a `WINDOW` at a time."""
    reader = segment.file.reader
    inner = [
        at
        for at in reader.entry_points()
        if at > segment.start and (segment.stop is None or at < segment.stop)
    ]
    starts, stops = [segment.start, *inner], [*inner, segment.stop]
    for at in permutation(len(starts), key).tolist():
        yield _shuffled(reader.named(starts[at], stops[at]), derive(key, at))


def _shuffled(records: Iterator[Pick], key: int) -> Iterator[Pick]:
    while window := list(itertools.islice(records, WINDOW)):
        run, place = window[0]
        order = permutation(len(window), derive(key, int(run.indexes[place])))
        yield from (window[at] for at in order.tolist())


def _in_turn(iterators: Iterator[Iterator[T]], width: int) -> Iterator[T]:
    """One item from each of `width` iterators in turn; one that ends gives way to the next."""
    active: collections.deque[Iterator[T]] = collections.deque()
    while True:
        current = next(iterators, None) if len(active) < width else None
        if current is None:
            if not active:
                return
            current = active.popleft()
        for item in itertools.islice(current, 1):
            active.append(current)
            yield item
