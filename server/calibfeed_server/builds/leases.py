"""The right to build a key, held by one server at a time and lost when its holder dies."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Protocol

from calibfeed_server.store import locks

_POLL_SECONDS = 0.05


class Leases(Protocol):
    def hold(
        self, key: str, waiting: Callable[[], None]
    ) -> contextlib.AbstractAsyncContextManager[None]:
        """Wait for the lease, calling `waiting` if another has it."""


class FileLeases:
    """For servers that share a cache folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @contextlib.asynccontextmanager
    async def hold(self, key: str, waiting: Callable[[], None]) -> AsyncIterator[None]:
        while True:
            with locks.attempt(self._folder / f"{key}.lease") as held:
                if held:
                    yield
                    return
            waiting()
            await asyncio.sleep(_POLL_SECONDS)
