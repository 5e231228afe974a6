"""How many rows each source of a mix gives, and in what order they are stored."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path

import numpy as np

from calibfeed.contract.recipe import Source
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.store.table import Row

# The numbers of shares for which a strided layout is kept in proportion. 1 does the same for
# contiguous ones. Another list gives other tables.
_STRIDES = np.array([1, 1, 1, *range(2, 17), 20, 24, 28, 32, 40, 48, 56, 64, 96, 128])


def apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Divides `total` by the weights. The largest remainders, and of equal ones the first, win."""
    exact = [Fraction(str(weight)) for weight in weights]  # 0.1 as it was typed, not as stored.
    quotas = [total * weight / sum(exact) for weight in exact]
    counts = [int(quota) for quota in quotas]
    by_remainder = sorted(range(len(counts)), key=lambda i: counts[i] - quotas[i])
    for index in by_remainder[: total - sum(counts)]:
        counts[index] += 1
    return counts


def shares(sources: Sequence[Source], total: int | None) -> list[int | None]:
    """Each source's rows: its own count, or its weight's part of the rest. None is all of them."""
    if total is None:
        return [source.num_samples for source in sources]
    rest = total - sum(source.num_samples or 0 for source in sources)
    weights = [source.weight or 1 for source in sources if source.num_samples is None]
    weighted = iter(apportion(rest, weights))
    return [source.num_samples or next(weighted) for source in sources]


def skips(sources: Sequence[Source], skip: int, counts: Sequence[int | None]) -> list[int]:
    """The rows that each source leaves out: those that it would give to a table of `skip` rows."""
    counted = sum(source.num_samples or 0 for source in sources)
    if counted <= skip and any(source.num_samples is None for source in sources):
        return [count or 0 for count in shares(sources, skip)]
    return apportion(skip, [count or 0 for count in counts])


def interleave(counts: Sequence[int]) -> Iterator[int]:
    """The source of each row.

    Taking turns would give a strided share one source only. So each row goes to the source that
    is furthest behind, summed over the shares that the row would fall into.
    """
    left = np.array(counts)
    proportions = left / left.sum() * 2**20
    due = proportions.astype(np.int64)  # Whole numbers, so that every machine breaks ties alike.
    firsts = np.cumsum(_STRIDES) - _STRIDES
    behind = np.zeros((_STRIDES.sum(), len(left)), np.int64)
    for row in range(left.sum()):
        mine = firsts + row % _STRIDES
        behind[mine] += due
        source = int(np.where(left > 0, behind[mine].sum(axis=0), np.iinfo(np.int64).min).argmax())
        behind[mine, source] -= 2**20
        left[source] -= 1
        yield source


def mix(streams: Sequence[Iterable[Row]], folder: Path | None, settings: Settings) -> Iterator[Row]:
    """Interleaves the sources' rows. They wait in nameless files until all counts are known."""
    if len(streams) == 1:
        yield from streams[0]
        return
    with ExitStack() as stack:
        spools = [stack.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in streams]
        counts, size = [0] * len(streams), 0
        for index, rows in enumerate(streams):
            for row in rows:
                size += row.nbytes
                settings.enforce("max_table_bytes", size, "The table")
                pickle.dump(row, spools[index])
                counts[index] += 1
            spools[index].seek(0)
        for source in interleave(counts) if any(counts) else ():
            yield pickle.load(spools[source])
