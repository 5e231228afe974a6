"""Estimates how much more of a source the fold will need, and what mapping it will cost."""

import math

from calibfeed_server.pipeline.like.pool import POOL_FACTOR
from calibfeed_server.pipeline.mapping import Mapped
from calibfeed_server.pipeline.plan import Chunk, Plan

# Where the estimate has proved too low, reading may be ahead by this part of what was folded.
_BEYOND = 0.25
# A source without a known end is expected to hold so many times what was folded.
_UNKNOWN_REST = 3


class Demand:
    """The counts of one source. They decide when chunks are read and where, but never any row."""

    def __init__(self, plan: Plan, source: int) -> None:
        recipe, own = plan.recipe, plan.sources[source]
        self._rows = None if own.count is None else own.skip + own.count
        if recipe.like and source < len(plan.sources) - 1:
            self._rows = POOL_FACTOR * (recipe.num_samples or 0) // (len(plan.sources) - 1)
        self._row_tokens = None if own.fit == "truncate" else recipe.seq_len
        self._total: int | None = None
        self._read = self._folded = self._tokens = 0
        self._costs: list[float] = []  # Seconds a record, of the first chunks.

    def read(self, chunk: Chunk) -> None:
        self._read += len(chunk)
        self._total = chunk.total

    def folded(self, mapped: Mapped) -> None:
        self._folded += mapped.records
        self._tokens += mapped.tokens

    def timed(self, chunk: Chunk, seconds: float) -> None:
        """Notes what a chunk took. The first may have loaded an engine, which a second shows."""
        cost = seconds / len(chunk)
        self._costs = [*self._costs[-1:], cost, cost] if chunk.has_media else [*self._costs, cost]
        del self._costs[:-2]

    @property
    def share_folded(self) -> float | None:
        """The part of the source's records that the fold has had, if their number is known."""
        return self._folded / self._total if self._total else None

    def wants_more(self) -> bool:
        """Whether the fold will probably come to the next chunk."""
        return self._read < self._needed()

    def seconds_left(self) -> float:
        """The time that one core needs to map the rest. It is 0 until chunks have been timed."""
        if len(self._costs) < 2:
            return 0.0
        needed = min(self._needed(), self._total or math.inf)
        left = needed - self._folded if needed < math.inf else _UNKNOWN_REST * self._folded
        return min(self._costs) * left

    def _needed(self) -> float:
        if self._rows is None:
            return math.inf
        # At most so many rows have come of it, as filters and `dedupe` may have dropped some.
        made = self._tokens / self._row_tokens if self._row_tokens else self._folded
        return self._folded * max(self._rows / max(made, 1), 1 + _BEYOND)
