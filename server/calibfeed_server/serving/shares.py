"""Which rows each share holds: arithmetic on the rows' lengths, with no I/O and no state."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from calibfeed.contract.plan import Plan
from calibfeed_server.runtime.permutation import derive, permutation

Indexes = NDArray[np.int64]


@dataclass(frozen=True)
class Share:
    rows: Indexes  # In the order of delivery.
    repeats: int = 0  # So many at the end are there only to fill batches.

    def part(self, start: int, stop: int | None) -> "Share":
        rows = self.rows[start:stop]
        originals = max(0, len(self.rows) - self.repeats - start)
        return Share(rows, max(0, len(rows) - originals))


@dataclass(frozen=True)
class Summary:
    """What a share holds."""

    rows: int
    repeats: int
    batches: int
    tokens: int
    padding: int  # Added if each batch is padded to its longest row.
    cut: int  # Removed if each batch is cut to its shortest.


def arrange(lengths: Indexes, plan: Plan, seed: int, epoch: int) -> Indexes:
    """The order that all shares are cut from. This is the costly part, and ignores dp_rank."""
    count = len(lengths)
    if plan.order == "shuffled":
        order = permutation(count, derive(seed, "epoch", epoch))
    else:
        order = np.arange(count, dtype=np.int64)
    if plan.layout == "balanced":
        # Rows are dropped before the balancing, which dropping would otherwise undo.
        kept = plan.share_rows(count) * plan.dp_size if plan.tail == "drop" else count
        order[:kept] = order[_balance(lengths[order[:kept]], plan.dp_size)]
    elif plan.dynamic and plan.order == "longest_first":
        order = _longest_first(order, lengths)
    return order


def static_share(order: Indexes, lengths: Indexes, plan: Plan, row_offset: int = 0) -> Share:
    count, rank, size = len(order), plan.dp_rank, plan.dp_size
    wanted = plan.share_rows(count - row_offset)
    if plan.layout == "contiguous":
        rows = order[count * rank // size : count * (rank + 1) // size][:wanted]
    else:
        rows = order[row_offset + rank :: size][:wanted]
    if plan.order == "longest_first":
        rows = _longest_first(rows, lengths)
    if len(rows) == wanted:
        return Share(rows)
    # The stride runs on past the end and wraps, so a resumed pass repeats the same rows.
    places = row_offset + rank + size * np.arange(len(rows), wanted)
    return Share(np.concatenate([rows, order[places % count]]), wanted - len(rows))


def claimed_share(order: Indexes, batch_size: int, batches: list[int]) -> Share:
    """The rows of these batches. Claims rise, so the table's one short batch can only be last."""
    parts = [order[batch * batch_size : (batch + 1) * batch_size] for batch in batches]
    return Share(np.concatenate([order[:0], *parts]))


def summarize(share: Share, lengths: Indexes, batch_size: int) -> Summary:
    own = lengths[share.rows]
    starts = np.arange(0, len(own), batch_size)
    sizes = np.diff(starts, append=len(own))
    tokens = int(own.sum())
    return Summary(
        rows=len(own),
        repeats=share.repeats,
        batches=len(starts),
        tokens=tokens,
        padding=int(np.maximum.reduceat(own, starts) @ sizes) - tokens,
        cut=tokens - int(np.minimum.reduceat(own, starts) @ sizes),
    )


def _longest_first(rows: Indexes, lengths: Indexes) -> Indexes:
    return rows[_by_falling(lengths[rows])]


def _by_falling(values: Indexes) -> Indexes:
    return _by_rising(values.max(initial=0) - values)


def _by_rising(values: Indexes) -> Indexes:
    """A stable argsort of values from 0 up. NumPy sorts those of 16 bits in linear time."""
    return np.argsort(values.astype(np.min_scalar_type(values.max(initial=0))), kind="stable")


def _balance(lengths: Indexes, size: int) -> Indexes:
    """A reordering whose strides have even token totals, each stride keeping its rows' order.

    Rows are dealt in rounds from the longest down, and in each round the lightest share takes the
    longest row. So row counts differ by at most one, and totals by at most the longest row.
    """
    count, by_length = len(lengths), _by_falling(lengths)
    takers = _deal(lengths[by_length], size)
    # Shares that got a row in the last round become the first ranks, as with a plain stride.
    ranks = np.empty(count, np.int64)
    ranks[by_length] = np.argsort(takers[-1])[takers.ravel()[:count]]
    strides = np.arange(takers.size).reshape(takers.shape).T.ravel()
    order = np.empty(count, np.int64)
    order[strides[strides < count]] = _by_rising(ranks)
    return order


def _deal(falling: Indexes, size: int) -> Indexes:
    """For each round of `size` rows, the shares from the lightest to the heaviest before it.

    A round of equal rows leaves that order as it is. So the loop visits only the others, and there
    are no more of those than there are different lengths.
    """
    before_last = falling[: (len(falling) - 1) // size * size].reshape(-1, size)
    unequal = before_last[:, 0] != before_last[:, -1]
    totals = np.zeros(size, np.int64)
    orders = [np.arange(size)]
    for dealt in before_last[unequal]:
        totals[orders[-1]] += dealt
        orders.append(totals.argsort(kind="stable"))
    return np.take(np.array(orders), np.concatenate([[0], np.cumsum(unequal)]), axis=0)
