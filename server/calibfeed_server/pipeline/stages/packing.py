"""The last stage: samples become rows, one each or several together."""

import abc
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from calibfeed_server.pipeline.items import Dropped, Ids, Mask
from calibfeed_server.pipeline.samples import Fitted, Samples, picked
from calibfeed_server.pipeline.stages.base import Stage
from calibfeed_server.pipeline.stages.fitting import no_room
from calibfeed_server.store.row_blocks import Counts, Lists, Values

# `pack_whole` keeps so many rows open. Another number gives other tables.
OPEN_ROWS = 64


class Packer(abc.ABC):
    """Makes one source's rows. It takes no record beyond the one that completes the last row."""

    ended = False  # Whether it takes no more records.

    @abc.abstractmethod
    def take(self, samples: Samples, wanted: int) -> tuple[Fitted, int]:
        """Up to `wanted` rows, and how many of the first records it has taken for them."""

    @property
    def has_rows(self) -> bool:
        """Whether it can give a row without another record."""
        return False

    def end(self) -> None:
        """Says that no more records will come."""
        self.ended = True


class Pack(Stage):
    """Makes a row of each sample, or of several if `fit` packs them."""

    def packer(self) -> Packer:
        context, seq_len = self.context, self.context.recipe.seq_len
        if context.fit == "pack":
            return Joiner(seq_len, context.tokenizer.prefix, np.empty(0, np.int32))
        if context.fit == "pack_whole":
            return _FirstFit(seq_len, context.skip, context.count)
        return _OneEach()


def _whole(pieces: Samples, counts: Counts, taken: Samples, rows_before: Counts) -> Fitted:
    """Rows of `counts` whole samples each. `rows_before` is for each of the records `taken`."""
    sizes, segments, dropped = pieces.sizes, pieces.segments(), ~taken.live
    firsts = np.cumsum(counts) - counts
    return Fitted(
        Lists(pieces.flat(pieces.ids), np.add.reduceat(sizes, firsts)),
        None if pieces.mask is None else pieces.flat(pieces.mask),
        Lists(segments.values, np.add.reduceat(segments.lengths, firsts)),
        pieces,
        counts,
        sizes,
        np.zeros(len(pieces), bool),
        [None] * len(counts),
        taken.take(dropped),
        rows_before[dropped],
    )


class _OneEach(Packer):
    def take(self, samples: Samples, wanted: int) -> tuple[Fitted, int]:
        live = np.flatnonzero(samples.live)[:wanted]
        taken = samples.take(slice(live[-1] + 1)) if len(live) == wanted else samples
        counts = np.ones(len(live), np.int64)
        return _whole(samples.take(live), counts, taken, np.cumsum(taken.live)), len(taken)


@dataclass
class _OpenRow:
    room: int
    places: list[tuple[Samples, int]] = field(default_factory=list)


class _FirstFit(Packer):
    """Puts each sample into the first open row that has room for it.

    The first `skip` rows are closed together, so that they are those of a table of `skip` rows.
    """

    def __init__(self, seq_len: int, skip: int, count: int | None) -> None:
        self._seq_len, self._skip = seq_len, skip
        self._limit = None if count is None else skip + count
        self._opened = 0
        self._open: deque[_OpenRow] = deque()
        self._closed: deque[_OpenRow] = deque()

    @property
    def has_rows(self) -> bool:
        return bool(self._closed)

    def end(self) -> None:
        super().end()
        self._closed += self._open
        self._open.clear()

    def take(self, samples: Samples, wanted: int) -> tuple[Fitted, int]:
        live = np.flatnonzero(samples.live)
        held = Samples.joined([samples.take(live)])  # Open rows keep it in memory.
        closed = np.full(len(samples), len(self._closed))
        count = 0 if self.ended or len(self._closed) >= wanted else len(samples)
        sizes = held.sizes.tolist() if count else []
        for place, (at, size) in enumerate(zip(live.tolist(), sizes, strict=False)):
            if row := self._row_for(size):
                row.places.append((held, place))
                row.room -= size
                while self._open and not self._open[0].room:
                    self._closed.append(self._open.popleft())
                closed[at] = len(self._closed)
            else:
                samples = samples.drop(np.arange(len(samples)) == at, Dropped("no_room"))
                self.end()
            if self.ended or len(self._closed) >= wanted:
                count = at + 1
                break
        rows = [self._closed.popleft().places for _ in range(min(wanted, len(self._closed)))]
        pieces = picked([place for row in rows for place in row]) if rows else held.take(slice(0))
        counts, before = np.array(list(map(len, rows)), np.int64), np.maximum.accumulate(closed)
        return _whole(pieces, counts, samples.take(slice(count)), before[:count]), count

    def _row_for(self, size: int) -> _OpenRow | None:
        """The first open row with so much room, or a new one unless all rows have been opened."""
        for row in self._open:
            if row.room >= size:
                return row
        if self._opened == self._limit:
            return None
        while self._open and (self._opened == self._skip or len(self._open) == OPEN_ROWS):
            self._closed.append(self._open.popleft())
        self._open.append(_OpenRow(self._seq_len))
        self._opened += 1
        return self._open[-1]


class Joiner(Packer):
    """Makes full rows of the samples' tokens, each row between `prefix` and `suffix`."""

    def __init__(self, seq_len: int, prefix: Ids, suffix: Ids) -> None:
        self._prefix, self._suffix = prefix, suffix
        self._room = seq_len - len(prefix) - len(suffix)
        if self._room <= 0:
            raise no_room(seq_len, len(prefix) + len(suffix))
        self._open: list[Samples] = []  # The samples with tokens that are in no row yet,
        self._waiting = 0  # the number of those tokens,
        self._used = 0  # and how many of the first sample's are in a row.

    @property
    def has_rows(self) -> bool:
        return self._waiting >= (1 if self.ended else self._room)

    def take(self, samples: Samples, wanted: int) -> tuple[Fitted, int]:
        if (empty := samples.live & (samples.facts["size"] == 0)).any():
            samples = samples.having(encoded=samples.facts["encoded"] * ~empty)
            samples = samples.drop(empty, Dropped("empty"))
        totals = self._waiting + np.cumsum(samples.sizes)
        needed = min(wanted * self._room, 2**62)
        taken = samples.take(slice((self._waiting < needed) * (totals.searchsorted(needed) + 1)))
        dropped = ~taken.live
        before = totals[: len(taken)][dropped] // self._room
        pool = Samples.joined([*self._open, taken.take(taken.live)])
        # Each sample's end, counted from the first token that is in no row.
        ends = np.cumsum(pool.facts["size"]) - self._used
        starts, total = ends - pool.facts["size"], len(pool.ids) - self._used
        partial = self.ended and 0 < total < self._room
        room = total if partial else self._room
        rows = min(total // room, wanted)
        row_ends, span = np.arange(1, rows + 1) * room, rows * room
        cuts = np.sort(np.concatenate([[0], ends[(ends < span) & (ends % room != 0)], row_ends]))
        owners = ends.searchsorted(cuts[:-1], "right")
        own = slice(self._used, self._used + span)
        lengths = np.full(rows, room + len(self._prefix) + len(self._suffix))
        fitted = Fitted(
            Lists(framed(pool.ids[own], room, self._prefix, self._suffix), lengths),
            None if pool.mask is None else self._framed_mask(pool.mask[own], room),
            Lists(lengths.astype(np.int32), np.ones(rows, np.int64)),
            pool.take(owners),
            np.diff(cuts.searchsorted(row_ends), prepend=0),
            np.diff(cuts),
            cuts[:-1] > starts[owners],
            ["partial_row" if partial else None] * rows,
            taken.take(dropped),
            before,
        )
        first = int(ends.searchsorted(span, "right"))
        self._open, self._waiting = [pool.take(slice(first, None))], total - span
        self._used = span - int(starts[first]) if self._waiting else 0
        return fitted, len(taken)

    def _framed_mask(self, mask: Mask, room: int) -> Mask:
        prefix, suffix = (np.zeros(len(part), np.uint8) for part in (self._prefix, self._suffix))
        return framed(mask, room, prefix, suffix)


def framed(values: Values, room: int, prefix: Values, suffix: Values) -> Values:
    """The values with a prefix and a suffix around each `room` of them."""
    if not len(prefix) + len(suffix):
        return values
    rows = values.reshape(-1, room)
    before, after = (np.broadcast_to(part, (len(rows), len(part))) for part in (prefix, suffix))
    return np.concatenate([before, rows, after], axis=1).ravel()
