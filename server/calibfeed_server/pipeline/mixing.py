"""How many rows each source of a mix gives, and in what order they are stored."""

import itertools
import pickle
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import IO

import numpy as np

from calibfeed.contract.recipe import Source
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.store.row_blocks import RowBlock

_BYTES_AT_ONCE = 2 * 1024**2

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


def mix(
    streams: Sequence[Iterable[RowBlock]], folder: Path | None, settings: Settings
) -> Iterator[RowBlock]:
    """Interleaves the sources' rows. They wait in nameless files until all counts are known."""
    if len(streams) == 1:
        yield from streams[0]
        return
    with ExitStack() as stack:
        spools = [_Spool(stack.enter_context(tempfile.TemporaryFile(dir=folder))) for _ in streams]
        size = largest = 0
        for spool, blocks in zip(spools, streams, strict=True):
            for block in blocks:
                size, largest = size + int(block.sizes.sum()), max(largest, int(block.sizes.max()))
                settings.enforce("max_table_bytes", size, "The table")
                spool.write(block)
        order = interleave([spool.rows for spool in spools]) if size else iter(())
        while sources := list(itertools.islice(order, _BYTES_AT_ONCE // max(largest, 256) + 1)):
            counts = sorted(Counter(sources).items())
            parts = [part for source, count in counts for part in spools[source].read(count)]
            yield RowBlock.joined(parts).take(np.argsort(np.argsort(sources, kind="stable")))


class _Spool:
    """One source's rows on disk. All are written, and then they are read in order."""

    def __init__(self, file: IO[bytes]) -> None:
        self.rows = 0
        self._file = file
        self._unread: RowBlock | None = None

    def write(self, block: RowBlock) -> None:
        pickle.dump(block, self._file, pickle.HIGHEST_PROTOCOL)
        self.rows += len(block)

    def read(self, rows: int) -> Iterator[RowBlock]:
        if self._unread is None:
            self._file.seek(0)
        while rows:
            block: RowBlock = self._unread or pickle.load(self._file)
            part, self._unread = block.take(slice(rows)), block.take(slice(rows, None))
            rows -= len(part)
            yield part
