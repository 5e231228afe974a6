"""Maps chunks on this machine, in copies of the build's own process.

Each copy has one thread and one chunk at a time. The fold counts as one more, unless it waits, so a
build never has more processes at work than its share of the cores. A copy that dies, hangs or takes
too much memory loses its chunk to the fold, which maps it under the server's limits.
"""

import contextlib
import dataclasses
import io
import logging
import os
import selectors
import signal
import socket
import time
from collections.abc import Iterable, Sequence

import psutil

from calibfeed_server.builds import forking, frames
from calibfeed_server.builds.executors.work import Work, answer, request
from calibfeed_server.builds.server_link import ServerLink
from calibfeed_server.pipeline.mapping import Mapper
from calibfeed_server.pipeline.plan import Chunk
from calibfeed_server.runtime import logs
from calibfeed_server.runtime.settings import MIB

_WATCH_SECONDS = 0.1
# A chunk is overdue after so long, and so many times as long as the slowest before it.
_OVERDUE_SECONDS = 60.0
_OVERDUE_FACTOR = 10
_SOCKET_BYTES = 4 * MIB  # So that a copy can usually hand in its result without waiting.


def _own_memory(process: psutil.Process) -> int:
    """Resident bytes, without those of mapped files, which a copy has only once it uses them."""
    memory = process.memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


class _Copy:
    def __init__(self, mapper: Mapper) -> None:
        self.work: Work | None = None
        self.since = 0.0
        ours, theirs = socket.socketpair()
        for end in (ours, theirs):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
        self.stream = forking.private(io.FileIO(ours.detach(), "r+"))
        self._inherited = _own_memory(psutil.Process())
        with io.FileIO(theirs.detach(), "r+") as stream:

            def serve() -> None:
                while True:
                    frames.send(stream, answer(mapper, frames.receive(stream)))

            self.pid = forking.fork(serve)
        self._process = psutil.Process(self.pid)

    def memory(self) -> int:
        """What it has taken since it was made."""
        with contextlib.suppress(psutil.Error):
            return max(_own_memory(self._process) - self._inherited, 0)
        return 0

    def kill(self) -> None:
        os.kill(self.pid, signal.SIGKILL)
        forking.reap(self.pid)
        self.stream.close()
        if self.work:
            self.work.away = False


class Forks:
    def __init__(self, mapper: Mapper, link: ServerLink, on_s3: Sequence[bool]) -> None:
        """`on_s3` says of each source whether it is there, where a copy cannot read."""
        self._mapper, self._link, self._on_s3 = mapper, link, on_s3
        self._copies: list[_Copy] = []
        self._most: int | None = None  # Once memory has run short.
        self._next_watch, self._overdue = 0.0, _OVERDUE_SECONDS
        self.most_bytes = 1
        self._ready = selectors.PollSelector()
        self._ready.register(link.orders, selectors.EVENT_READ)

    def width(self) -> int:
        return self._link.cores if self._most is None else min(self._link.cores, self._most)

    def has_room(self, fold_waits: bool) -> bool:
        busy = sum(copy.work is not None for copy in self._copies)
        return busy < min(self.width(), self._link.cores - (not fold_waits))

    def has_spare_core(self) -> bool:
        return False

    def submit(self, work: Work) -> None:
        chunk = self._downloaded(work.chunk) if self._on_s3[work.chunk.source] else work.chunk
        if chunk is None:
            return
        try:
            copy = next((copy for copy in self._copies if copy.work is None), None) or self._add()
        except OSError as error:
            logs.event("helper_not_started", level=logging.WARNING, reason=error.strerror)
            self._most = len(self._copies)
            return
        data = request(self._mapper, chunk)
        copy.work, copy.since = work, time.monotonic()
        work.away, self.most_bytes = True, max(self.most_bytes, 2 * len(data))
        try:
            frames.send(copy.stream, data)
        except ConnectionError:
            self._lose(copy, "it ended")

    def collect(self, soon: Iterable[Work], wait: bool) -> None:
        for key, _ in self._ready.select(_WATCH_SECONDS if wait else 0):
            if (copy := key.data) is None:
                self._link.attend()
                continue
            try:
                data = frames.receive(copy.stream)
            except EOFError:
                self._lose(copy, "it ended")
                continue
            work, copy.work = copy.work, None
            work.answer, work.away = data, False
            self.most_bytes = max(self.most_bytes, 2 * len(data))
            self._overdue = max(self._overdue, _OVERDUE_FACTOR * (time.monotonic() - copy.since))
        if time.monotonic() >= self._next_watch:
            self._next_watch = time.monotonic() + _WATCH_SECONDS
            self._watch()

    def close(self) -> None:
        for copy in list(self._copies):
            self._remove(copy)

    def _downloaded(self, chunk: Chunk) -> Chunk | None:
        """The chunk with its remote rows and media. None if damage leaves it to the fold."""
        records = chunk.records.loaded(self._mapper.contexts[chunk.source].stream.fetch)
        if any(run.is_remote for run in records.runs):
            return None
        return self._mapper.with_media(dataclasses.replace(chunk, records=records))

    def _add(self) -> _Copy:
        copy = _Copy(self._mapper)
        self._copies.append(copy)
        self._ready.register(copy.stream, selectors.EVENT_READ, copy)
        return copy

    def _watch(self) -> None:
        for copy in list(self._copies):
            if copy.work and time.monotonic() - copy.since > self._overdue:
                self._lose(copy, "its chunk is overdue")
        taken = {copy: copy.memory() for copy in self._copies}
        total = psutil.Process().memory_info().rss + sum(taken.values())
        if taken and total > self._mapper.plan.settings.max_build_memory:
            self._lose(max(taken, key=taken.__getitem__), "the build is at --max-build-memory")
            self._most = len(self._copies)

    def _lose(self, copy: _Copy, reason: str) -> None:
        logs.event("helper_lost", level=logging.WARNING, reason=reason)
        self._remove(copy)

    def _remove(self, copy: _Copy) -> None:
        self._ready.unregister(copy.stream)
        self._copies.remove(copy)
        copy.kill()
