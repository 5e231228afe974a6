"""Hashes and stores an upload's pieces on threads, while further pieces arrive."""

import asyncio
import collections
from collections.abc import Callable

from calibfeed_server.runtime.settings import MIB
from calibfeed_server.store.local.uploads import Incoming

# With so many bytes waiting for a thread, no more are read from the sender.
_MOST_WAITING_BYTES = 6 * MIB


class _Lane:
    """Does one kind of work on pieces, in their order. It has a thread only while some wait."""

    def __init__(self, work: Callable[[memoryview], None]) -> None:
        self._work = work
        self._waiting: collections.deque[memoryview] = collections.deque()
        self._running: asyncio.Task[None] | None = None

    def add(self, piece: memoryview) -> None:
        """Raises if the work has failed on an earlier piece."""
        if self._running and self._running.done():
            self._running.result()
            self._running = None
        self._waiting.append(piece)
        self._running = self._running or asyncio.create_task(self._run())

    async def wait_for_room(self) -> None:
        if sum(map(len, self._waiting.copy())) >= _MOST_WAITING_BYTES:
            await self.catch_up()

    async def catch_up(self) -> None:
        """Waits until no piece is left. Raises if the work failed on one, which ends the lane."""
        if self._running:
            await asyncio.shield(self._running)

    async def _run(self) -> None:
        while self._waiting:  # A piece may come just as the thread finds none.
            await asyncio.to_thread(self._work_off)

    def _work_off(self) -> None:
        while self._waiting:
            self._work(self._waiting.popleft())


class UploadWriter:
    """When its `async with` block ends, in whatever way, all that it was given is in the file."""

    def __init__(self, incoming: Incoming) -> None:
        self.size = incoming.size  # With the pieces that are not yet written.
        self._hashing, self._storing = _Lane(incoming.count), _Lane(incoming.store)

    async def __aenter__(self) -> "UploadWriter":
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await self._catch_up()
        except asyncio.CancelledError:  # The caller has left, and its file is about to be closed.
            await self._catch_up()
            raise

    async def write(self, data: memoryview) -> None:
        """Takes the next piece. Raises if an earlier one could not be written."""
        self.size += len(data)
        self._hashing.add(data)
        self._storing.add(data)
        await self._hashing.wait_for_room()
        await self._storing.wait_for_room()

    async def _catch_up(self) -> None:
        try:
            await self._hashing.catch_up()
        finally:
            await self._storing.catch_up()
