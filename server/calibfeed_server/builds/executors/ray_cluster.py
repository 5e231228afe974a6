"""Maps chunks on a Ray cluster, through a driver process. Ray places the tasks and retries them."""

import copyreg
import functools
import io
import itertools
import logging
import os
import pickle
import selectors
import socket
import subprocess
import sys
import time
from collections.abc import Iterable
from dataclasses import replace

from calibfeed.contract import errors
from calibfeed_server.builds import forking, frames
from calibfeed_server.builds.executors.ray_messages import (
    ANSWERED,
    FAILED,
    READY,
    REPLY,
    TICKET,
    error_of,
)
from calibfeed_server.builds.executors.ray_readers import RayReaders
from calibfeed_server.builds.executors.ray_worker import Setup
from calibfeed_server.builds.executors.work import Work, request
from calibfeed_server.builds.identity import ResolvedTokenizer
from calibfeed_server.builds.server_link import ServerLink
from calibfeed_server.pipeline.mapping import Mapper
from calibfeed_server.pipeline.plan import Plan
from calibfeed_server.runtime import hidden_torch, logs
from calibfeed_server.runtime.addresses import redact
from calibfeed_server.runtime.libraries import library_version, source_digest
from calibfeed_server.sources.kinds.downloads import Download
from calibfeed_server.sources.portions import held_runs

# A worker must have the server's versions of these, and with a processor also of those.
_DECIDING = ("calibfeed", "transformers", "tokenizers")
_DECIDING_MEDIA = ("pillow", "soundfile", "soxr")
# The driver needs no credentials but Ray's own, so it cannot pass any on.
_CREDENTIALS = ("AWS_", "HF_", "HUGGING", "MODELSCOPE_")
# An autoscaler adds nodes only while tasks wait, so a cluster without cores is given some.
_LEAST_WIDTH = 2
_FETCHED_AHEAD = 8
_WATCH_SECONDS = 0.1


def pickled_for_ray(plan: Plan) -> bytes:
    """The plan without the passwords and signatures of its URLs, which only the server reads."""
    named = [
        replace(source, path=redact(source.path)) if isinstance(source.path, str) else source
        for source in plan.recipe.all_sources
    ]
    pickler = pickle.Pickler(data := io.BytesIO())
    pickler.dispatch_table = copyreg.dispatch_table | {
        Download: lambda file: (Download, (redact(file.url), file.digest))
    }
    pickler.dump(replace(plan, recipe=plan.recipe.with_all_sources(named)))
    return data.getvalue()


class RayCluster:
    def __init__(self, mapper: Mapper, link: ServerLink, tokenizer: ResolvedTokenizer) -> None:
        """Connects, or raises `Unavailable`."""
        self._mapper, self._link, self._settings = mapper, link, mapper.plan.settings
        self._away: dict[int, Work] = {}
        self._asked: set[int] = set()  # The tickets whose answers are on their way.
        self.most_bytes = 1
        self.fold_maps = False
        self._tickets = itertools.count(1)
        self._cores: int | None = None
        ours, theirs = socket.socketpair()
        self._stream = forking.private(io.FileIO(ours.detach(), "r+"))
        self._ready = selectors.PollSelector()
        self._ready.register(self._stream, selectors.EVENT_READ)
        self._ready.register(link.orders, selectors.EVENT_READ)
        kept = {k: v for k, v in os.environ.items() if not k.startswith(_CREDENTIALS)}
        to_readers, of_readers = socket.socketpair()
        self._readers = RayReaders(to_readers, link, self._gone)
        with theirs, of_readers:
            self._driver = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.ray_driver", str(of_readers.fileno())],
                stdin=theirs.fileno(),
                pass_fds=[of_readers.fileno()],
                env={"RAY_USAGE_STATS_ENABLED": "0"} | kept,
            )
        try:
            self._connect(tokenizer)
        except BaseException:
            self.close()
            raise
        for number, source in enumerate(mapper.plan.sources):
            if portions := source.files.portions:
                portions.elsewhere = functools.partial(self._readers.outline, number)

    def width(self) -> int:
        return max(self._cores or 0, _LEAST_WIDTH)

    def has_room(self, fold_waits: bool) -> bool:
        return True  # Ray queues the chunks, and the executor bounds how many are read.

    def has_spare_core(self) -> bool:
        return self._link.cores > 1

    def submit(self, work: Work) -> None:
        chunk = self._mapper.self_contained(work.chunk)
        keys = [(chunk.source, *run.portion) for run in held_runs(chunk.records)]
        data = pickle.dumps((request(self._mapper, chunk), keys))
        work.away, work.ticket = True, next(self._tickets)
        self._away[work.ticket] = work
        self.most_bytes = max(self.most_bytes, 2 * len(data))
        self._send(TICKET.pack(work.ticket), data)

    def collect(self, soon: Iterable[Work], wait: bool) -> None:
        for work in itertools.islice(soon, _FETCHED_AHEAD):
            if work.away and work.ticket not in self._asked:
                self._asked.add(work.ticket)
                self._send(TICKET.pack(work.ticket))
        timeout = _WATCH_SECONDS if wait else 0
        while events := self._ready.select(timeout):
            timeout = 0
            if any(key.fileobj is self._stream for key, _ in events):
                self._receive()
            else:
                self._link.attend()
                return

    def close(self) -> None:
        self._driver.kill()
        self._driver.wait()
        self._stream.close()
        self._readers.close()
        while self._away:
            self._away.popitem()[1].away = False

    def _connect(self, resolved: ResolvedTokenizer) -> None:
        tokenizer, address = self._mapper.contexts[0].tokenizer, self._settings.ray_address
        setup = Setup(
            source_digest(),
            hidden_torch.can_import(),
            resolved,
            {digest: place.read_bytes() for _, place, digest in resolved.files},
            tokenizer.fingerprint,
            pickled_for_ray(self._mapper.plan),
        )
        names = _DECIDING + (_DECIDING_MEDIA if tokenizer.processor else ())
        versions = {name: version for name in names if (version := library_version(name))}
        self._send(pickle.dumps((address, versions, pickle.dumps(setup))))
        seconds = self._settings.ray_timeout_seconds
        deadline = time.monotonic() + seconds
        while self._cores is None:
            if time.monotonic() > deadline:
                raise errors.Unavailable(
                    f"The Ray cluster at {address} cannot be reached: it gave no answer in "
                    f"{seconds:g} s. Check --ray-address, or raise --ray-timeout-seconds."
                )
            self.collect((), wait=True)
        logs.event("ray_connected", address=address, cores=self._cores)

    def _send(self, *parts: bytes) -> None:
        try:
            frames.send(self._stream, *parts)
        except ConnectionError:
            raise self._gone() from None

    def _receive(self) -> None:
        try:
            message = memoryview(frames.receive(self._stream))
        except EOFError:
            raise self._gone() from None
        ticket, outcome, cores = REPLY.unpack_from(message)
        rest, work = message[REPLY.size :], self._away.pop(ticket, None)
        self._cores = cores
        self._asked.discard(ticket)
        if work:
            work.away = False
        if outcome == FAILED:
            if work is None:
                raise error_of(rest)
            work.error = error_of(rest)
        elif work and outcome == ANSWERED:
            work.answer = rest
        elif outcome != READY:
            logs.event("helper_lost", level=logging.WARNING, reason="Ray gave up on its chunk")

    def _gone(self) -> errors.Unavailable:
        return errors.Unavailable(
            f"The Ray cluster at {self._settings.ray_address} cannot be reached: Ray has ended the "
            "connection, and the server's log says why. An address without ray:// works only on a "
            "node of the cluster. The next call goes on from the build's checkpoint."
        )
