"""Callers who ask for one key at once share one task and its progress."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

T = TypeVar("T")

# A caller whose connection broke has this long to come back before an unwanted build is stopped.
_ABANDONED_SECONDS = 5.0


@dataclass(frozen=True)
class Progress:
    stage: str
    rows_kept: int = 0
    rows_read: int = 0
    tokens_kept: int = 0
    tokens_per_second: float = 0.0
    seconds_left: float | None = None


Report = Callable[[Progress], None]


class _Flight(Generic[T]):
    def __init__(self, work: Callable[[Report], Coroutine[Any, Any, T]]) -> None:
        self.progress: Progress | None = None
        self.followers: set[asyncio.Event] = set()
        self.stop_timer: asyncio.TimerHandle | None = None
        self.task = asyncio.create_task(work(self._report))
        self.task.add_done_callback(self._finish)

    def _report(self, progress: Progress) -> None:
        if progress != self.progress:
            self.progress = progress
            self._wake()

    def _finish(self, task: "asyncio.Task[T]") -> None:
        if not task.cancelled():
            task.exception()  # Or asyncio complains about a failure that nobody waited for.
        self._wake()

    def _wake(self) -> None:
        for follower in self.followers:
            follower.set()


class SingleFlight(Generic[T]):
    def __init__(self) -> None:
        self._flights: dict[str, _Flight[T]] = {}
        self._tasks: set[asyncio.Task[T]] = set()

    async def follow(
        self, key: str, work: Callable[[Report], Coroutine[Any, Any, T]]
    ) -> AsyncGenerator[Progress | T, None]:
        """Yield the latest progress as it changes, and last the result of `work`."""
        flight = self._join(key, work)
        changed = asyncio.Event()
        flight.followers.add(changed)
        try:
            while not flight.task.done():
                changed.clear()
                if flight.progress:
                    yield flight.progress
                await changed.wait()
            yield flight.task.result()
        finally:
            flight.followers.remove(changed)
            if not flight.followers and not flight.task.done():
                loop = asyncio.get_running_loop()
                flight.stop_timer = loop.call_later(_ABANDONED_SECONDS, self._stop, key, flight)

    def _join(self, key: str, work: Callable[[Report], Coroutine[Any, Any, T]]) -> _Flight[T]:
        flight = self._flights.get(key)
        if flight is None or flight.task.done():
            started = flight = self._flights[key] = _Flight(work)
            self._tasks.add(flight.task)
            flight.task.add_done_callback(self._tasks.discard)
            flight.task.add_done_callback(lambda _: self._stop(key, started))
        if flight.stop_timer:
            flight.stop_timer.cancel()
        return flight

    def _stop(self, key: str, flight: _Flight[T]) -> None:
        if self._flights.get(key) is flight:
            del self._flights[key]
        flight.task.cancel()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
