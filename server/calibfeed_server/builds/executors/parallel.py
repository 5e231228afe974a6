"""The executor of a server's builds. It starts small, and widens as a build turns out to be large.

The first chunks are mapped in the build's own process, which shows what the rest will cost. If
that pays, copies of the process map the rest, and it joins them if every record is wanted. If the
rest is long and there is a cluster, Ray maps it. The fold gets the results in order, and a chunk
that fails elsewhere matters only once its turn comes.
"""

import collections
import pickle
import time
from collections.abc import Callable, Generator, Iterator

from calibfeed_server.builds.executors.checkpoint import Checkpoint
from calibfeed_server.builds.executors.demand import Demand
from calibfeed_server.builds.executors.work import Helpers, Work, map_ahead, pickled
from calibfeed_server.builds.pace import Pace
from calibfeed_server.pipeline.mapping import Mapped, Mapper
from calibfeed_server.pipeline.plan import Chunk
from calibfeed_server.runtime.settings import Settings

# A copy is made in milliseconds, but then pays for each page that it or its parent first writes to.
# On two cores, copies gain time from about this much work on.
_WORTH_FORKING_SECONDS = 0.8
# They gain sooner if the fold maps beside them, since that takes one copy less.
_WORTH_MAPPING_BESIDE_SECONDS = 0.25
# Chunks that are read and not yet folded: so many for each that can be mapped at once,
_AHEAD = 2
# and within this part of --max-build-memory.
_MEMORY_SHARE = 0.25

Start = Callable[[Mapper], Helpers]


class ParallelExecutor:
    """Maps the sources of one build. Close it when the build ends."""

    def __init__(
        self,
        settings: Settings,
        checkpoint: Checkpoint,
        pace: Pace,
        forks: Start | None,
        ray: Start | None,
    ) -> None:
        """`forks` and `ray` start the two kinds of helpers, where the server has them."""
        self._settings, self._checkpoint, self._pace = settings, checkpoint, pace
        self._start_forks, self._start_ray = forks, ray
        self._helpers: Helpers | None = None
        self._largest = 0  # The bytes of the largest result so far.

    def map(self, mapper: Mapper, chunks: Iterator[Chunk]) -> Generator[Mapped, None, None]:
        if (first := next(chunks, None)) is None:
            return
        source = _Source(first, chunks, Demand(mapper.plan, first.source))
        self._pace.follow(first.source, source.demand)
        encoder = mapper.contexts[0].encoder
        while source.ahead or source.read():
            work = self._next(source, mapper)
            data = work.answer or self._checkpoint.get(work.chunk)
            mapped, mismatched = pickle.loads(data) if data else work.mapped_here or (None, False)
            # Once fastokens has been caught out, no later chunk may come from it.
            if mapped is None or (encoder.mismatched and not mismatched):
                started = time.thread_time()
                mapped, data = mapper(work.chunk), None
                source.demand.timed(work.chunk, time.thread_time() - started)
            encoder.mismatched |= mismatched
            source.demand.folded(mapped)
            self._largest = max(self._largest, mapped.nbytes)
            if self._checkpoint.wants(work.chunk) and not mapped.failed:  # The error may pass.
                self._checkpoint.put(work.chunk, data or pickled(mapper, mapped))
            yield mapped

    def has_spare_core(self) -> bool:
        """Whether the map leaves the fold a second core at present."""
        return self._helpers is not None and self._helpers.has_spare_core()

    def close(self) -> None:
        if self._helpers:
            self._helpers.close()

    def _next(self, source: "_Source", mapper: Mapper) -> Work:
        """The source's next chunk, once it is back from the helpers or if it is not for them."""
        work = source.ahead[0]
        if not self._checkpoint.has(work.chunk):
            self._widen(source, mapper)
        if helpers := self._helpers:
            helpers.collect(source.ahead, wait=False)
            if helpers.fold_maps:
                self._map_beside(source, helpers, mapper)
            else:
                self._wait_for(source, helpers)
        if work.error:
            raise work.error
        return source.ahead.popleft()

    def _wait_for(self, source: "_Source", helpers: Helpers) -> None:
        """Has the helpers map the next chunk, and leaves them the fold's core meanwhile."""
        work = source.ahead[0]
        if not work.offered and not self._checkpoint.has(work.chunk):
            while helpers.width() and not helpers.has_room(fold_waits=True):
                helpers.collect(source.ahead, wait=True)
            self._feed(source, helpers, fold_waits=True)
        while work.away:
            self._feed(source, helpers, fold_waits=True)
            helpers.collect(source.ahead, wait=True)
        work.offered = True
        self._feed(source, helpers, fold_waits=False)

    def _map_beside(self, source: "_Source", helpers: Helpers, mapper: Mapper) -> None:
        """Maps later chunks while the next one is away. That spares a process and some copying."""
        work = source.ahead[0]
        work.offered = True
        self._feed(source, helpers, fold_waits=False)
        while work.away:
            if own := next(self._free_chunks(source, helpers), None):
                map_ahead(mapper, own)
            helpers.collect(source.ahead, wait=own is None)
            self._feed(source, helpers, fold_waits=False)

    def _widen(self, source: "_Source", mapper: Mapper) -> None:
        """Starts the helpers that the work which is left deserves."""
        beside = mapper.plan.needs_every_record
        worth = _WORTH_MAPPING_BESIDE_SECONDS if beside else _WORTH_FORKING_SECONDS
        if self._start_ray and self._pace.lasts(self._settings.ray_min_seconds):
            self.close()
            start, self._start_ray, self._helpers = self._start_ray, None, None
            self._helpers = start(mapper)
            for work in source.ahead:
                work.offered = bool(work.answer or work.mapped_here or work.error)
        elif self._start_forks and not self._helpers and source.demand.seconds_left() >= worth:
            self._helpers = self._start_forks(mapper)

    def _feed(self, source: "_Source", helpers: Helpers, fold_waits: bool) -> None:
        """Gives the helpers the earliest chunks that nobody has."""
        free = self._free_chunks(source, helpers)
        while helpers.has_room(fold_waits) and (work := next(free, None)):
            helpers.submit(work)

    def _free_chunks(self, source: "_Source", helpers: Helpers) -> Iterator[Work]:
        """The chunks that nobody has, read ahead as far as is allowed. Each is given out once."""
        each = max(helpers.most_bytes, 2 * self._largest)  # At first, the helpers know no size.
        fitting = int(self._settings.max_build_memory * _MEMORY_SHARE) // each
        most = min(_AHEAD * helpers.width() + 1, fitting)
        waiting = collections.deque(work for work in source.ahead if not work.offered)
        while True:
            if not waiting:
                if len(source.ahead) >= most or not source.demand.wants_more() or not source.read():
                    return
                waiting.append(source.ahead[-1])
            work = waiting.popleft()
            work.offered = True
            if not self._checkpoint.has(work.chunk):
                yield work


class _Source:
    """One source's chunks: those that are read and not yet folded, and the rest."""

    def __init__(self, first: Chunk, rest: Iterator[Chunk], demand: Demand) -> None:
        self.ahead = collections.deque([Work(first)])
        self.demand = demand
        self._rest = rest
        demand.read(first)

    def read(self) -> bool:
        """Reads another chunk, if there is one."""
        if (chunk := next(self._rest, None)) is not None:
            self.demand.read(chunk)
            self.ahead.append(Work(chunk))
        return chunk is not None
