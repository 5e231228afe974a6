"""The server's handle on one worker process, which runs one task at a time within the limits."""

import asyncio
import contextlib
import json
import logging
import os
import pickle
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from calibfeed.contract import errors
from calibfeed_server.builds import frames
from calibfeed_server.builds.environment import worker_environment
from calibfeed_server.builds.server_link import ORDER_BYTES, ServerLink
from calibfeed_server.builds.single_flight import Progress, Report
from calibfeed_server.runtime import logs
from calibfeed_server.runtime.settings import GIB, Settings

if TYPE_CHECKING:
    from calibfeed_server.sources.access import Access

_WATCH_SECONDS = 0.05
_FROZEN_LOOK_SECONDS = 1.0
# A task is large once it has worked this long since its first progress, and long if it has worked,
# or expects to work, for the second time.
_LARGE_SECONDS = 0.5
_LONG_SECONDS = 10.0
# A worker that does not come to the end of a chunk in this time is not waited for.
_COPY_SECONDS = 2.0

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Job(Protocol):
    """Anything that a worker can run. The server pickles it, and its result must suit JSON."""

    @property
    def tokenizer_key(self) -> str:
        """A worker that has loaded this tokenizer is preferred."""

    def run(self, access: "Access", progress: ServerLink, /) -> dict[str, Any]: ...


class WorkerDied(errors.CalibfeedError):
    """A worker's process ended before it answered."""


class Worker:
    def __init__(
        self, pid: int, streams: Streams, orders: socket.socket, settings: Settings, torch: bool
    ) -> None:
        import psutil

        self.with_torch = torch
        self.last_tokenizer: str | None = None
        self.original: Worker | None = None  # The worker of which this one is a copy.
        self._child: asyncio.subprocess.Process | None = None  # A copy is not the server's child.
        self._pid, self._process = pid, None
        with contextlib.suppress(psutil.Error):
            self._process = psutil.Process(pid)
        self._answers, self._tasks = streams
        self._orders = orders
        self._settings = settings
        self._cores = 0
        self._unanswered = False
        self._first_progress: float | None = None
        self._last_news = self._seconds_left = 0.0
        orders.setblocking(False)

    @classmethod
    async def start(cls, settings: Settings, cores: int, with_torch: bool = False) -> "Worker":
        (tasks, their_tasks), (orders, their_orders) = socket.socketpair(), socket.socketpair()
        with their_tasks, their_orders:
            child = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "calibfeed_server.builds.worker"),
                str(their_orders.fileno()),
                stdin=their_tasks.fileno(),
                stdout=their_tasks.fileno(),
                pass_fds=[their_orders.fileno()],
                env=worker_environment(cores),
                # The Hugging Face libraries take a Hub id for a folder if one of that name is here.
                cwd=settings.cache_dir / "locks",
                start_new_session=True,  # Ctrl-C is for the server, which then drains.
            )
        streams = await asyncio.open_unix_connection(sock=tasks, limit=GIB)
        worker = cls(child.pid, streams, orders, settings, with_torch)
        worker._child = child
        worker._send((settings.without_secrets(), with_torch))
        return worker

    async def copy(self) -> "Worker | None":
        """An idle copy of this busy worker, with its tokenizers. None if it does not make one."""
        (tasks, their_tasks), (orders, their_orders) = socket.socketpair(), socket.socketpair()
        with their_tasks, their_orders, contextlib.suppress(OSError):
            theirs = [their_tasks.fileno(), their_orders.fileno()]
            socket.send_fds(self._orders, [bytes(ORDER_BYTES)], theirs)
        with contextlib.ExitStack() as unless_made:
            unless_made.callback(orders.close)
            streams = await asyncio.open_unix_connection(sock=tasks, limit=GIB)
            unless_made.callback(streams[1].close)
            try:
                hello = json.loads(await asyncio.wait_for(streams[0].readline(), _COPY_SECONDS))
            except (asyncio.TimeoutError, ConnectionError, ValueError):
                return None
            unless_made.pop_all()
        copy = Worker(hello["pid"], streams, orders, self._settings, self.with_torch)
        copy.original, copy.last_tokenizer = self, self.last_tokenizer
        return copy

    @property
    def alive(self) -> bool:
        return not (self._answers.at_eof() or self._answers.exception())

    @property
    def large(self) -> bool:
        """Whether it is running a task that has turned out not to be small."""
        return self._seconds_building() > _LARGE_SECONDS

    @property
    def long(self) -> bool:
        return max(self._seconds_building(), self._seconds_left) > _LONG_SECONDS

    def memory(self) -> int:
        import psutil

        try:
            return int(self._process.memory_info().rss) if self._process else 0
        except psutil.Error:
            return 0

    def allow(self, cores: int) -> None:
        """Tells the worker its share of the cores, if that has changed."""
        if cores != self._cores:
            with contextlib.suppress(OSError):  # It has ended, or is behind with its orders.
                self._orders.send(cores.to_bytes(ORDER_BYTES, "little"))
                self._cores = cores

    async def run(self, task: Job, report: Report, watch: Callable[[], None]) -> dict[str, Any]:
        """Runs a task, and calls `watch` now and then. If this raises, stop the worker."""
        self.last_tokenizer, self._unanswered = task.tokenizer_key, True
        started = next_look = self._last_news = time.monotonic()
        self._send(task)
        answer, enforce = asyncio.create_task(self._answer(report)), self._settings.enforce
        stall = "The build's time without progress"
        if self._settings.ray_address:
            stall += ", which includes any wait for a free CPU on Ray,"
        try:
            while not (await asyncio.wait([answer], timeout=_WATCH_SECONDS))[0]:
                now = time.monotonic()
                enforce("max_build_seconds", now - started, "The build's time in seconds")
                stalled = now - self._last_news
                enforce("max_stall_seconds", stalled, stall)
                enforce("max_build_memory", self.memory(), "The build's memory")
                if stalled > self._settings.frozen_seconds and now > next_look:
                    next_look = now + _FROZEN_LOOK_SECONDS
                    self._kill_frozen()
                watch()
            return answer.result()
        finally:
            answer.cancel()
            self._first_progress, self._seconds_left = None, 0.0

    async def stop(self) -> None:
        """Kills the worker, and the processes that map its chunks."""
        # The id of one that ended while it was idle may be another process's by now.
        if self.alive or self._unanswered:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._pid, signal.SIGKILL)
        self.close()
        if self._child:
            await self._child.wait()

    def close(self) -> None:
        self._tasks.close()
        self._orders.close()

    def _kill_frozen(self) -> None:
        """Kills the worker or its helpers if a signal has stopped them, so their work is redone."""
        import psutil

        with contextlib.suppress(psutil.Error):
            for process in (self._process, *self._process.children()) if self._process else ():
                if process.status() == psutil.STATUS_STOPPED:
                    logs.event("worker_frozen", level=logging.WARNING, pid=process.pid)
                    process.kill()

    def _seconds_building(self) -> float:
        return 0.0 if self._first_progress is None else time.monotonic() - self._first_progress

    def _send(self, value: object) -> None:
        data = pickle.dumps(value)
        if not self._tasks.is_closing():
            self._tasks.write(frames.header(len(data)) + data)

    async def _answer(self, report: Report) -> dict[str, Any]:
        with contextlib.suppress(ConnectionError):
            while (line := await self._answers.readline()).endswith(b"\n"):
                message: dict[str, Any] = json.loads(line)
                if "progress" not in message:
                    self._unanswered = False
                    return message
                progress = Progress(**{"stage": "building", **message["progress"]})
                self._last_news = time.monotonic()
                self._first_progress = self._first_progress or self._last_news
                self._seconds_left = progress.seconds_left or 0.0
                report(progress)
        if self._child is None:
            raise WorkerDied("The build's process ended. The machine may be out of memory.")
        status = await self._child.wait()
        how = signal.Signals(-status).name if status < 0 else f"exit status {status}"
        hint = " The machine may be out of memory." if status == -signal.SIGKILL else ""
        raise WorkerDied(f"The build's process ended with {how}.{hint}")
