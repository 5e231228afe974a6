"""A worker's side of its talk with the server.

The worker sends JSON lines, so that nothing a build does can run code in the server. On a second
socket the server tells it how many cores it may use, or asks for a copy of it. The worker looks at
that socket between chunks and while it waits for others, where it holds no lock that a copy needs.
"""

import contextlib
import io
import json
import os
import signal
import socket
import time
from collections.abc import Callable
from typing import Any, NoReturn

from calibfeed_server.builds import forking
from calibfeed_server.runtime.thread_pools import POOLS

ORDER_BYTES = 4  # An order is a number of cores, or else comes with the two sockets of a copy.
_PROGRESS_SECONDS = 0.1


def end_without_server() -> NoReturn:
    """Ends the worker at once, and with it the processes that map its chunks."""
    if os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(0)


class ServerLink:
    """What a task gets of the server. Calling it reports progress."""

    def __init__(
        self,
        answers: io.RawIOBase,
        orders: socket.socket,
        serve_copy: Callable[[int, int], None],
        all_cores: int,
    ) -> None:
        """`serve_copy` is a copy's whole life. It takes the sockets for its tasks and orders."""
        self.cores = 1  # This worker's share of the server's.
        self._all_cores = all_cores
        self._has_copies = False
        self.orders = forking.private(orders)
        self._answers = forking.private(answers)
        self._serve_copy = serve_copy
        self._next_progress = 0.0

    def __call__(
        self, rows_kept: int, rows_read: int, tokens_kept: int = 0, **further: Any
    ) -> None:
        """Takes the fields of `Progress`. Most calls send nothing, so it may be called often."""
        if time.monotonic() >= self._next_progress:
            self._next_progress = time.monotonic() + _PROGRESS_SECONDS
            counts = {"rows_kept": rows_kept, "rows_read": rows_read, "tokens_kept": tokens_kept}
            self.send(progress=counts | further)
            self.attend()

    def begin_task(self) -> None:
        self._next_progress = 0.0
        self.attend()

    def send(self, **message: Any) -> None:
        rest = memoryview(json.dumps(message).encode() + b"\n")
        try:
            while rest:
                rest = rest[self._answers.write(rest) :]
        except ConnectionError:
            end_without_server()

    def attend(self) -> None:
        """Carries out the orders that have come."""
        self.orders.setblocking(False)
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while (order := socket.recv_fds(self.orders, ORDER_BYTES, 2))[0]:
                if sockets := order[1]:
                    self._copy(*sockets)
                else:
                    self.cores = int.from_bytes(order[0], "little")
        self._tell_pools()

    def share_with_copies(self, has_copies: bool) -> None:
        """Says whether copies that map chunks are using some of this worker's cores."""
        self._has_copies = has_copies
        self._tell_pools()

    def _tell_pools(self) -> None:
        POOLS.rest(self._has_copies or self.cores < self._all_cores)

    def _copy(self, tasks: int, orders: int) -> None:
        def serve() -> None:
            os.setsid()  # So that neither is killed with the other.
            self._serve_copy(tasks, orders)

        with contextlib.suppress(OSError):  # Without a copy, the server starts a new worker.
            forking.reap(forking.fork(serve))
        os.close(tasks)
        os.close(orders)
