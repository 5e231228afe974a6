"""Asks a Ray driver for the outlines of portions, and tells it which portions it may drop."""

import collections
import io
import logging
import pickle
import selectors
import socket
import threading
import weakref
from collections.abc import Callable

from calibfeed.contract import errors
from calibfeed_server.builds import forking, frames
from calibfeed_server.builds.executors.ray_messages import FAILED, LOST, PortionKey, error_of
from calibfeed_server.builds.server_link import ServerLink
from calibfeed_server.runtime import logs
from calibfeed_server.sources.portions import Outline, PortionName

# So many further portions of a file are read while the plan works on one.
_READ_AHEAD = 2


class RayReaders:
    def __init__(
        self, channel: socket.socket, link: ServerLink, gone: Callable[[], errors.Unavailable]
    ) -> None:
        """`gone` makes the error for a driver that has ended."""
        self._stream = forking.private(io.FileIO(channel.detach(), "r+"))
        self._link, self._gone = link, gone
        self._dropped: collections.deque[PortionKey] = collections.deque()
        self._lock = threading.Lock()  # A shuffled source begins its first files on threads.
        self._own_thread = threading.get_ident()

    def outline(self, source: int, name: PortionName, owner: object) -> Outline | None:
        """A portion's outline, or None if Ray gave up. The cluster keeps it while `owner` lives."""
        numbers = range(name.number, name.number + 1 + _READ_AHEAD)
        keys = [(source, *name._replace(number=number)) for number in numbers]
        weakref.finalize(owner, self._dropped.append, keys[0])
        with self._lock:
            dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
            try:
                frames.send(self._stream, pickle.dumps((keys, dropped)))
                self._wait()
                outcome, data = pickle.loads(frames.receive(self._stream))
            except (ConnectionError, EOFError):
                raise self._gone() from None
        if outcome == FAILED:
            raise error_of(data)
        outline: Outline | None = None if outcome == LOST else pickle.loads(data)
        if outline is None:
            logs.event("helper_lost", level=logging.WARNING, reason="Ray gave up on reading a file")
        if outline is None or outline.is_last:
            self._dropped.extend(keys[1:])
        return outline

    def close(self) -> None:
        self._stream.close()

    def _wait(self) -> None:
        """Carries out the server's orders until the driver answers. Only one thread may do so."""
        if threading.get_ident() == self._own_thread:
            with selectors.PollSelector() as ready:
                ready.register(self._stream, selectors.EVENT_READ)
                ready.register(self._link.orders, selectors.EVENT_READ)
                while all(key.fileobj is not self._stream for key, _ in ready.select()):
                    self._link.attend()
