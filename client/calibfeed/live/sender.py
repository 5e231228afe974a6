"""Sends a writer's whole puts: each in a call of its own, or in one call while they come fast."""

import contextlib
import math
import os
import queue
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

from calibfeed.transport.cancellation import never_free_at_exit
from calibfeed.v1.live_pb2 import PutResponse

# Puts that follow one another within this time share a call, which ends after such a pause.
BUSY_SECONDS = 0.25

# A forked child must not even free its parent's calls, so it keeps them all.
_calls: "weakref.WeakSet[Any]" = weakref.WeakSet()
_inherited: list[Any] = []
os.register_at_fork(after_in_child=lambda: _inherited.extend(_calls))


class _SharedCall:
    """One PutEach call, which takes puts until there is a pause between them."""

    def __init__(self, stub: Any, metadata: Any) -> None:
        self.stub = stub
        self._waiting: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._call = stub.PutEach(_until_a_pause(self._waiting), metadata=metadata)
        never_free_at_exit(self._call)
        _calls.add(self._call)

    def send(self, message: bytes) -> PutResponse | None:
        """The server's answer, or None if the call ended before the put was read."""
        self._waiting.put(message)
        answer = next(self._call, None)
        return None if answer is None else answer.put


def _until_a_pause(waiting: "queue.SimpleQueue[bytes]") -> Iterator[bytes]:
    with contextlib.suppress(queue.Empty):
        while True:
            yield waiting.get(timeout=BUSY_SECONDS)


class Sender:
    """Sends the puts of one writer that fit into a message.

    Threads may share it, and only one at a time uses the shared call. A pickled copy has no call.
    """

    def __init__(self) -> None:
        self._in_use = threading.Lock()
        self._shared: _SharedCall | None = None
        self._sent_at = -math.inf

    def __reduce__(self) -> tuple[Any, ...]:
        return Sender, ()

    def send(self, stub: Any, message: bytes, metadata: Any) -> PutResponse:
        before, self._sent_at = self._sent_at, time.monotonic()
        if self._sent_at - before < BUSY_SECONDS and self._in_use.acquire(blocking=False):
            try:
                if (answer := self._send_shared(stub, message, metadata)) is not None:
                    return answer
            finally:
                self._in_use.release()
        elif not self._in_use.locked():
            self._shared = None  # The pause has ended it.
        alone: PutResponse = stub.PutAtOnce(message, metadata=metadata).put
        return alone

    def _send_shared(self, stub: Any, message: bytes, metadata: Any) -> PutResponse | None:
        # It is taken away meanwhile, so that one that failed or was interrupted is never reused.
        shared, self._shared = self._shared, None
        if shared is None or shared.stub is not stub:
            shared = _SharedCall(stub, metadata)
        if (answer := shared.send(message)) is not None:
            self._shared = shared
        return answer
