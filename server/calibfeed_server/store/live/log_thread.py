"""The thread that appends one busy table's puts to its log.

A put waits for the one before it, so the way to a thread and back limits a table's rate. A pool's
futures and locks make that way nearly as long as a synced write to a fast disk.
"""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable

from calibfeed_server.runtime import background

# After so long without a put, the thread ends. The next put starts another.
PAUSE_SECONDS = 0.25
# The event loop stops waiting for a job to begin after so long. With a free core it begins sooner.
_HANDOVER_SECONDS = 0.00025

# The work, its result, and a lock that is held until it begins.
_Job = tuple[Callable[[], bool], "asyncio.Future[bool]", threading.Lock]


class LogThread:
    """Does jobs in order. It calls `at_a_pause` before it ends, and never during a job."""

    def __init__(self, at_a_pause: Callable[[], None]) -> None:
        self._at_a_pause = at_a_pause
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._running = False

    def run(self, work: Callable[[], bool]) -> "asyncio.Future[bool]":
        """The future result of `work`. Call it on the event loop.

        It blocks for a moment, so that the job can begin. Otherwise the loop would keep the GIL
        while it serves readers, and the disk would stand idle for that time.
        """
        result: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        unbegun = threading.Lock()
        unbegun.acquire()
        with self._lock:
            if not self._running:
                threading.Thread(target=self._work_off, name="log", daemon=True).start()
                self._running = True
            self._jobs.put((work, result, unbegun))
        unbegun.acquire(timeout=_HANDOVER_SECONDS)
        return result

    def _work_off(self) -> None:
        while True:
            with contextlib.suppress(queue.Empty):
                while True:
                    _do(*self._jobs.get(timeout=PAUSE_SECONDS))
            with background.logging_failure("close a live table's log"):
                self._at_a_pause()
            with self._lock:
                if self._jobs.empty():
                    self._running = False
                    return


def _do(work: Callable[[], bool], result: "asyncio.Future[bool]", unbegun: threading.Lock) -> None:
    unbegun.release()
    outcome: bool | Exception
    try:
        outcome = work()
    except Exception as error:
        outcome = error
    with contextlib.suppress(RuntimeError):  # The event loop has ended.
        result.get_loop().call_soon_threadsafe(_settle, result, outcome)


def _settle(result: "asyncio.Future[bool]", outcome: bool | Exception) -> None:
    if result.cancelled():
        return
    if isinstance(outcome, Exception):
        result.set_exception(outcome)
    else:
        result.set_result(outcome)
