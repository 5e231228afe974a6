"""How many batches a dynamic pass claims in one call, if the caller has not set `prefetch`.

Large claims save round trips, but a group keeps what it has claimed while others run dry. So a
claim grows only while the caller gets through it quickly, and only as far as the pass has shown.
"""

import math

# One batch beyond the one asked for halves the round trips and hardly unbalances the groups.
_FEWEST = 2

# Near its server, a group claims what it gets through in this time, and one batch for every
# `_MOST_NEAR` that it has had.
_NEAR_SECONDS = 0.02
_MOST_NEAR = 8

# Far from its server, it claims what it gets through in one round trip, and no more than it has
# had. Groups then end about a round trip apart. A longer wait is a busy server, not distance.
_FAR_ROUND_TRIP = 0.01
_LONGEST_ROUND_TRIP = 0.25
_MOST_FAR = 16


class ClaimSize:
    """Follows the calls of one pass, and sizes the next claim. Times are monotonic seconds."""

    def __init__(self) -> None:
        self.batches = _FEWEST
        self._had = 0
        self._asked_at = 0.0
        self._answered_at: float | None = None
        # The shortest so far, since a call may also wait for a sort, a ledger or a writer.
        self._round_trip = math.inf

    def asked(self, now: float) -> None:
        self._asked_at, self._answered_at = now, None

    def answered(self, now: float) -> None:
        """Notes that a block has arrived. The first one of a call ends its round trip."""
        if self._answered_at is None:
            self._answered_at = now
            self._round_trip = min(self._round_trip, now - self._asked_at)

    def ended(self, now: float, batches: int) -> None:
        """Notes that the caller is through with the batches of a call, however few they were."""
        if self._answered_at is None:
            return
        self._had += batches
        near = _within(_NEAR_SECONDS, batches, now - self._asked_at)
        self.batches = max(_FEWEST, min(near, self._had // _MOST_NEAR, _MOST_NEAR))
        if self._round_trip >= _FAR_ROUND_TRIP:
            round_trip = min(self._round_trip, _LONGEST_ROUND_TRIP)
            far = _within(round_trip, batches, now - self._answered_at)
            self.batches = max(self.batches, min(far, self._had, _MOST_FAR))


def _within(seconds: float, batches: int, took: float) -> int:
    """How many batches fit into `seconds`, at the pace of `batches` in `took` seconds."""
    return int(seconds * batches / max(took, 1e-6))
