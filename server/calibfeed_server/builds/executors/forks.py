"""Maps chunks on this machine, in copies of the build's own process.

Each copy has one thread. The fold counts as one more, unless it waits, so a build has no more
processes at work than its share of the cores. When that share shrinks, the copies first finish the
chunks that they have. A copy that dies, hangs or takes too much memory loses its chunks to the
fold, which maps them under the server's limits.
"""

import dataclasses
import logging
import selectors
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import psutil

from calibfeed_server.builds.executors.forked_copy import MOST_CHUNKS, ForkedCopy, ResultNotWritten
from calibfeed_server.builds.executors.work import Work, request
from calibfeed_server.builds.server_link import ServerLink
from calibfeed_server.pipeline.mapping import Mapper
from calibfeed_server.pipeline.plan import Chunk
from calibfeed_server.runtime import logs

_WATCH_SECONDS = 0.1
# A chunk is overdue after so long, and so many times as long as the slowest before it.
_OVERDUE_SECONDS = 60.0
_OVERDUE_FACTOR = 10


class Forks:
    def __init__(
        self, mapper: Mapper, link: ServerLink, on_s3: Sequence[bool], scratch: Path
    ) -> None:
        """`on_s3` says of each source whether it is there, where a copy cannot read."""
        self._mapper, self._link, self._on_s3, self._scratch = mapper, link, on_s3, scratch
        # The fold maps ahead only if it will need every chunk. One beyond a sample's end might
        # crash its process, and must not take the build along.
        self.fold_maps = mapper.plan.needs_every_record
        self._copies: list[ForkedCopy] = []
        self._most: int | None = None  # A limit on copies, once memory or disk has run short.
        self._next_watch, self._overdue = 0.0, _OVERDUE_SECONDS
        self.most_bytes = 1
        self._ready = selectors.PollSelector()
        self._ready.register(link.orders, selectors.EVENT_READ)

    def width(self) -> int:
        return self._link.cores if self._most is None else min(self._link.cores, self._most)

    def has_room(self, fold_waits: bool) -> bool:
        busy, most = self._busy(), self._most_busy(fold_waits)
        # While the fold maps it hands out nothing, so a copy must have its next chunk already.
        queues = self.fold_maps and len(busy) == most
        return len(busy) < most or (queues and any(len(c.chunks) < MOST_CHUNKS for c in busy))

    def has_spare_core(self) -> bool:
        return False

    def submit(self, work: Work) -> None:
        chunk = self._downloaded(work.chunk) if self._on_s3[work.chunk.source] else work.chunk
        if chunk is None:
            return
        try:
            copy = self._next_copy()
        except OSError as error:
            logs.event("helper_not_started", level=logging.WARNING, reason=error.strerror)
            self._most = len(self._copies)
            return
        data = request(self._mapper, chunk)
        self.most_bytes = max(self.most_bytes, 2 * len(data))
        try:
            copy.give(work, data)
        except ConnectionError:
            self._lose(copy, "it ended")
        except OSError as error:
            self._lose(copy, f"its chunk could not be written: {error.strerror}")
            self._most = len(self._copies)

    def collect(self, soon: Iterable[Work], wait: bool) -> None:
        seconds = _WATCH_SECONDS if wait else 0
        while ready := self._ready.select(seconds):
            seconds = 0
            for copy in (key.data for key, _ in ready if key.data):
                self._take(copy)
            if any(key.data is None for key, _ in ready):
                self._link.attend()
                break  # The server's socket stays ready once the server has ended.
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

    def _busy(self) -> list[ForkedCopy]:
        return [copy for copy in self._copies if copy.chunks]

    def _most_busy(self, fold_waits: bool) -> int:
        return min(self.width(), self._link.cores - (not fold_waits))

    def _next_copy(self) -> ForkedCopy:
        """The copy for another chunk. It is an idle or a new one, if a core is free for that."""
        if self.fold_maps and len(busy := self._busy()) == self._most_busy(fold_waits=False):
            return min(busy, key=lambda copy: (len(copy.chunks), copy.since))
        return next((copy for copy in self._copies if not copy.chunks), None) or self._add()

    def _add(self) -> ForkedCopy:
        copy = ForkedCopy(self._mapper, self._scratch)
        self._copies.append(copy)
        self._ready.register(copy.turns, selectors.EVENT_READ, copy)
        self._link.share_with_copies(True)
        return copy

    def _take(self, copy: ForkedCopy) -> None:
        seconds = time.monotonic() - copy.since
        try:
            self.most_bytes = max(self.most_bytes, 2 * copy.take())
            self._overdue = max(self._overdue, _OVERDUE_FACTOR * seconds)
        except EOFError:
            self._lose(copy, "it ended")
        except ResultNotWritten as error:
            self._lose(copy, f"its result could not be written: {error}")
            self._most = len(self._copies)

    def _watch(self) -> None:
        for copy in list(self._copies):
            if copy.chunks and time.monotonic() - copy.since > self._overdue:
                self._lose(copy, "its chunk is overdue")
        taken = {copy: copy.memory() for copy in self._copies}
        total = psutil.Process().memory_info().rss + sum(taken.values())
        if taken and total > self._mapper.plan.settings.max_build_memory:
            self._lose(max(taken, key=taken.__getitem__), "the build is at --max-build-memory")
            self._most = len(self._copies)

    def _lose(self, copy: ForkedCopy, reason: str) -> None:
        logs.event("helper_lost", level=logging.WARNING, reason=reason)
        self._remove(copy)

    def _remove(self, copy: ForkedCopy) -> None:
        self._ready.unregister(copy.turns)
        self._copies.remove(copy)
        copy.kill()
        self._link.share_with_copies(bool(self._copies))
