"""How a server tells the others that a live table has changed, so that their readers need not poll.

A wake-up may be lost. That costs time and no rows, since a waiting reader looks again at each
heartbeat.
"""

import asyncio
import contextlib
import errno
import os
import socket
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from calibfeed_server.runtime import background
from calibfeed_server.store import locks
from calibfeed_server.store.local.tables import ID_LENGTH
from calibfeed_server.store.replicated.valkey_link import reaching

if TYPE_CHECKING:
    from valkey.asyncio import Valkey

# Is told the id of a table that has changed, or None if any may have.
Woken = Callable[[str | None], None]

_CHANNEL = "calibfeed:live"
_RECONNECT_SECONDS = 1.0
_SILENT_SECONDS = 60.0
# A server trusts its list of the others' pipes for so long, since it may announce each millisecond.
LISTED_SECONDS = 0.05


class Wakeups(Protocol):
    def listen(self, woken: Woken) -> None:
        """Starts to pass on what other servers announce, unless it has."""

    async def announce(self, id: str) -> None: ...

    def close(self) -> None: ...


class PipeWakeups:
    """For servers that share a cache folder on one machine. Each listens on a named pipe there."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._host = f"{socket.gethostname()}."
        self._path = folder / f"{self._host}{uuid.uuid4().hex}.pipe"
        self._listening: contextlib.ExitStack | None = None
        self._others: list[Path] = []
        self._listed_at = -float("inf")

    def listen(self, woken: Woken) -> None:
        if self._listening and self._path.exists():
            return
        self.close()
        self._listening = stack = contextlib.ExitStack()
        loop, draft = asyncio.get_running_loop(), self._path.with_suffix(".new")
        with background.logging_failure("listen for other servers' puts"):
            os.mkfifo(draft)
            # Open for writing too, or it would report its end whenever no server is writing.
            pipe = stack.enter_context(locks.opened(draft, os.O_RDWR | os.O_NONBLOCK))
            draft.rename(self._path)  # Only now, since a pipe without a reader is removed.
            stack.callback(self._path.unlink, missing_ok=True)
            loop.add_reader(pipe, _pass_on, pipe, woken)
            stack.callback(loop.remove_reader, pipe)
            woken(None)
            # Once more, for the puts of servers that did not yet know of this pipe.
            stack.callback(loop.call_later(2 * LISTED_SECONDS, woken, None).cancel)

    async def announce(self, id: str) -> None:
        if (now := time.monotonic()) - self._listed_at > LISTED_SECONDS:
            with contextlib.suppress(OSError):
                pipes = (name for name in os.listdir(self._folder) if name.endswith(".pipe"))
                self._others = [self._folder / name for name in pipes if name != self._path.name]
                self._listed_at = now
        for path in self._others:
            self._tell(path, id)

    def _tell(self, path: Path, id: str) -> None:
        try:
            with locks.opened(path, os.O_WRONLY | os.O_NONBLOCK) as pipe:
                os.write(pipe, id.encode())
        except OSError as error:
            # Seen from another machine, even a living server's pipe has no reader.
            if error.errno == errno.ENXIO and path.name.startswith(self._host):
                with contextlib.suppress(OSError):
                    path.unlink()

    def close(self) -> None:
        if self._listening:
            self._listening.close()


def _pass_on(pipe: int, woken: Woken) -> None:
    with contextlib.suppress(BlockingIOError):
        ids = os.read(pipe, 2048 * ID_LENGTH).decode(errors="replace")
        for id in {ids[at : at + ID_LENGTH] for at in range(0, len(ids), ID_LENGTH)}:
            woken(id)


class ValkeyWakeups:
    """For replicas, over a channel of their Valkey."""

    def __init__(self, client: "Valkey") -> None:
        self._client = client
        self._sender = uuid.uuid4().hex
        self._listening: asyncio.Task[None] | None = None

    def listen(self, woken: Woken) -> None:
        self._listening = self._listening or background.repeat(
            "listen for other replicas' puts",
            lambda: self._subscribe(woken),
            _RECONNECT_SECONDS,
            at_once=True,
        )

    async def _subscribe(self, woken: Woken) -> None:
        with reaching():
            async with self._client.pubsub() as channel:
                await channel.subscribe(_CHANNEL)
                # It starts afresh after a silence, which may be that of a dead connection.
                while message := await channel.get_message(timeout=_SILENT_SECONDS):
                    if message["type"] == "subscribe":
                        woken(None)
                    elif not message["data"].endswith(self._sender):
                        woken(message["data"][:ID_LENGTH])

    async def announce(self, id: str) -> None:
        with background.logging_failure("wake other replicas' readers"), reaching():
            await self._client.publish(_CHANNEL, id + self._sender)

    def close(self) -> None:
        if self._listening:
            self._listening.cancel()
