"""Hashes and stores an upload's pieces on threads, while further pieces arrive."""

import asyncio
from collections.abc import Callable

from calibfeed_server.runtime.settings import MIB
from calibfeed_server.store.local.uploads import Incoming

# With so many bytes waiting for the threads, no more are read from the sender.
_MOST_WAITING_BYTES = 3 * MIB


class UploadWriter:
    """When its `async with` block ends, in whatever way, all that it was given is in the file."""

    def __init__(self, incoming: Incoming) -> None:
        self.size = incoming.size  # With the pieces that are not yet written.
        self._incoming = incoming
        self._waiting: list[memoryview] = []
        self._writing: asyncio.Task[None] | None = None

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
        self._waiting.append(data)
        if self._writing is None or self._writing.done():
            await self._catch_up()
            self._writing = asyncio.create_task(self._write_waiting())
        elif sum(map(len, self._waiting)) >= _MOST_WAITING_BYTES:
            await self._catch_up()

    async def _catch_up(self) -> None:
        if self._writing:
            await asyncio.shield(self._writing)

    async def _write_waiting(self) -> None:
        while pieces := self._waiting:
            self._waiting = []
            await asyncio.gather(
                asyncio.to_thread(_for_each, pieces, self._incoming.count),
                asyncio.to_thread(_for_each, pieces, self._incoming.store),
            )


def _for_each(pieces: list[memoryview], work: Callable[[memoryview], None]) -> None:
    for piece in pieces:
        work(piece)
