"""Sends a large file while it is being hashed, if the server has never seen one like it.

An offer only saves time. Whatever becomes of it, Prepare says which files the server still lacks.
"""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import grpc

from calibfeed.contract.errors import CalibfeedError
from calibfeed.prepare.progress import Progress
from calibfeed.prepare.upload import AT_ONCE, Chunks
from calibfeed.transport.cancellation import cancelling, pause
from calibfeed.transport.connection import Connection

# A smaller file is hashed in less time than a round trip may take.
LEAST_BYTES = 8 * 1024**2
_PROGRESS_SECONDS = 0.1
_WITHDRAWAL_SECONDS = 5.0


class Offers(contextlib.ExitStack):
    """The offers of one Prepare. Those still under way at its end are cancelled."""

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection
        self._made: list[tuple[Chunks, Any]] = []
        self._sent = 0

    def while_hashing(self, path: Path, size: int, work: Callable[[], str]) -> str:
        """Returns the digest that `work` gives, and offers the file meanwhile."""
        digest: Future[str] = Future()
        earlier = len(self._made)
        under_way = sum(not call.done() for _, call in self._made)
        if size >= LEAST_BYTES and under_way < AT_ONCE and not self._connection.embedded:
            with contextlib.suppress(CalibfeedError):
                stub = self.enter_context(self._connection.stub())
                chunks = Chunks(path, size, digest, self._count)
                call = chunks.start(stub, self._connection.metadata)
                self.enter_context(cancelling(call))
                self._made.append((chunks, call))
        try:
            digest.set_result(work())
        except CalibfeedError:  # The file has changed, so the server is not to keep its start.
            for chunks, call in self._made[earlier:]:
                chunks.withdrawn = True
                digest.cancel()
                _ends_within(call, _WITHDRAWAL_SECONDS)
            raise
        finally:
            digest.cancel()  # After a failure, this ends the offer.
        return digest.result()

    def finish(self, progress: Progress) -> set[str]:
        """Waits for the offers made so far, and returns the digests of those that were taken."""
        made, self._made, shown = self._made, [], 0
        if not all(call.done() for _, call in made):
            progress.begin_upload(sum(chunks.size for chunks, _ in made))
        for _, call in made:
            while not _ends_within(call, _PROGRESS_SECONDS):
                progress.sent((sent := self._sent) - shown)
                shown = sent
        pause(0)
        stored = (chunks for chunks, call in made if call.code() == grpc.StatusCode.OK)
        return {chunks.digest.result() for chunks in stored if chunks.complete}

    def _count(self, size: int) -> None:
        self._sent += size


def _ends_within(call: Any, seconds: float) -> bool:
    with contextlib.suppress(grpc.FutureTimeoutError, grpc.FutureCancelledError):
        call.exception(seconds)
    return bool(call.done())
