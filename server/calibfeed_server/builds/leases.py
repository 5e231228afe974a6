"""The right to build a key, held by one server at a time and lost if its holder dies or hangs."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from calibfeed.contract.errors import Unavailable
from calibfeed_server.runtime import background, logs
from calibfeed_server.store import locks
from calibfeed_server.store.replicated.valkey_link import reaching

if TYPE_CHECKING:
    from valkey.asyncio import Valkey

_POLL_SECONDS = 0.05
_TOUCH_SECONDS = 1.0


class Leases(Protocol):
    def hold(
        self, key: str, waiting: Callable[[], None]
    ) -> contextlib.AbstractAsyncContextManager[None]:
        """Wait for the lease, calling `waiting` if another has it."""


class FileLeases:
    """Leases as file locks, for servers that share a cache folder.

    A frozen server keeps its locks. So a holder touches its file again and again, and a waiter
    replaces a file that it has seen untouched for `seconds`.
    """

    def __init__(self, folder: Path, seconds: float) -> None:
        self._folder = folder
        self._seconds = max(seconds, 3 * _TOUCH_SECONDS)

    @contextlib.asynccontextmanager
    async def hold(self, key: str, waiting: Callable[[], None]) -> AsyncIterator[None]:
        path = self._folder / f"{key}.lease"
        touched, since = None, time.monotonic()
        while True:
            with locks.attempt(path) as held:
                if held:
                    renewing = background.repeat(
                        "renew a lease", lambda: _touch(path), _TOUCH_SECONDS
                    )
                    try:
                        yield
                    finally:
                        renewing.cancel()
                    return
            with contextlib.suppress(FileNotFoundError):
                if (latest := path.stat().st_mtime_ns) != touched:
                    touched, since = latest, time.monotonic()
                elif time.monotonic() - since > self._seconds:
                    logs.event("lease_taken_over", level=logging.WARNING, key=key)
                    path.unlink()
            waiting()
            await asyncio.sleep(_POLL_SECONDS)


async def _touch(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.utime(path)


class ValkeyLeases:
    """Leases in Valkey, for replicas. One runs out unless its holder renews it.

    A holder that cannot renew goes on. At worst a second replica builds the same table, and each
    publishes it whole.
    """

    def __init__(self, client: "Valkey", seconds: float) -> None:
        self._client = client
        self._seconds = max(seconds, 1.0)

    @contextlib.asynccontextmanager
    async def hold(self, key: str, waiting: Callable[[], None]) -> AsyncIterator[None]:
        lock = self._client.lock(f"calibfeed:lease:{key}", self._seconds, thread_local=False)
        with reaching():
            while not await lock.acquire(blocking=False):
                waiting()
                await asyncio.sleep(2 * _POLL_SECONDS)
        renewing = background.repeat("renew a lease", lock.reacquire, self._seconds / 4)
        try:
            yield
        finally:
            renewing.cancel()
            with contextlib.suppress(Unavailable), reaching():
                await lock.release()
