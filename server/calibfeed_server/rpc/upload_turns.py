"""Lets one of the callers who have the same file send it, and another overtake one who is slow."""

import asyncio
import contextlib
import math
import time
import weakref
from collections.abc import AsyncIterator, Collection, Sequence
from pathlib import Path

# A sender keeps its turn while it delivers so many bytes in each such time.
_LEAST_BYTES = 1024**2
_PATIENCE_SECONDS = 2.0
_LOOK_SECONDS = 0.1


class Turn:
    """One caller's turn to send a file."""

    def __init__(self, slow_senders: Collection["Turn"]) -> None:
        self.ended = asyncio.Event()
        self.overtaken = False
        self.overtakes = list(slow_senders)
        self.file: Path | None = None  # Its bytes so far, unless they are of no use to others.
        # If the link itself is slow, more senders only make it slower. So each is given longer.
        self._patience = _PATIENCE_SECONDS * (1 + len(slow_senders))
        self._due = math.inf
        self._mark = -_LEAST_BYTES

    @property
    def is_slow(self) -> bool:
        return time.monotonic() > self._due

    def received(self, total: int) -> None:
        """Notes how many bytes have come. The clock runs from the first call."""
        if total >= self._mark + _LEAST_BYTES:
            self._mark, self._due = total, time.monotonic() + self._patience

    def received_all(self) -> None:
        """Stops the clock, since the time that storing takes is not the sender's."""
        self._due = math.inf


class Turns:
    def __init__(self) -> None:
        self._running: dict[str, set[Turn]] = {}
        # Only the first caller in a queue watches the senders.
        self._queues: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    @contextlib.asynccontextmanager
    async def take(self, keys: Sequence[str]) -> AsyncIterator[Turn]:
        """Waits until every sender of a file with one of these keys has ended or is slow."""
        async with self._queues.setdefault(keys[0], asyncio.Lock()):
            while steady := [turn for turn in self._senders(keys) if not turn.is_slow]:
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(steady[0].ended.wait(), _LOOK_SECONDS)
            slow = self._senders(keys)
            for turn in slow:
                turn.overtaken = True
            own = Turn(slow)
            for key in keys:
                self._running.setdefault(key, set()).add(own)
        try:
            yield own
        finally:
            own.ended.set()
            for key in keys:
                self._running[key].remove(own)
                if not self._running[key]:
                    del self._running[key]

    def _senders(self, keys: Sequence[str]) -> set[Turn]:
        return {turn for key in keys for turn in self._running.get(key, ())}
