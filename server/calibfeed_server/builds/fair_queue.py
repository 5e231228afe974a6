"""A fair queue for the workers: callers take turns, however many builds each has waiting.

There are `--workers` ordinary places, and as many for builds that have turned out to be large. A
build that moves to one of those frees its ordinary place, so small builds do not wait for it.
"""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from calibfeed_server.runtime import metrics
from calibfeed_server.runtime.settings import Settings


class NoRoom(Exception):
    """A long build holds an ordinary place that another waits for. It must queue as a large one."""


@dataclass(eq=False)
class Ticket:
    caller: str
    large: bool
    admitted: asyncio.Event


class FairQueue:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._waiting: list[Ticket] = []
        self._running: list[Ticket] = []
        # When each caller who is still here arrived or was last admitted. The earliest goes next.
        self._served: dict[str, int] = {}
        self._clock = itertools.count()

    @contextlib.asynccontextmanager
    async def take(
        self, caller: str, queued: Callable[[], None], *, large: bool = False
    ) -> AsyncIterator[Ticket]:
        """Waits for a place, and calls `queued` first if none is free."""
        ticket = Ticket(caller, large, asyncio.Event())
        self._waiting.append(ticket)
        self._served.setdefault(caller, next(self._clock))
        try:
            self._admit()
            if not ticket.admitted.is_set():
                self._settings.enforce("max_queued_builds", len(self._waiting), "One more build")
                queued()
                await ticket.admitted.wait()
            yield ticket
        finally:
            (self._running if ticket.admitted.is_set() else self._waiting).remove(ticket)
            if all(other.caller != caller for other in self._waiting + self._running):
                self._served.pop(caller, None)
            self._admit()

    def grow(self, ticket: Ticket, long: bool) -> None:
        """Moves a running build to a place for large ones, if one is free.

        If none is, a `long` build gets `NoRoom` as soon as it keeps another from starting.
        """
        if ticket.large:
            return
        if self._has_room(large=True):
            ticket.large = True
            self._admit()
        elif long and not all(waiting.large for waiting in self._waiting):
            raise NoRoom

    def _has_room(self, large: bool) -> bool:
        return sum(ticket.large == large for ticket in self._running) < self._settings.workers

    def _admit(self) -> None:
        while fitting := [ticket for ticket in self._waiting if self._has_room(ticket.large)]:
            ticket = min(fitting, key=lambda waiting: self._served[waiting.caller])
            self._waiting.remove(ticket)
            self._running.append(ticket)
            self._served[ticket.caller] = next(self._clock)
            ticket.admitted.set()
        metrics.QUEUED_BUILDS.set(len(self._waiting))
