"""One copy of a build's process, which maps the chunks that it is given, in their order.

A chunk and then its result lie in a nameless file, and a socket only says whose turn it is. So
neither process has to wait for the other to take a message, however large that is. If a
copy cannot write a result, the socket carries the reason.
"""

import collections
import contextlib
import io
import itertools
import os
import signal
import socket
import tempfile
import time
from pathlib import Path

import psutil

from calibfeed_server.builds import forking, frames
from calibfeed_server.builds.executors.work import Work, answer
from calibfeed_server.pipeline.mapping import Mapper

MOST_CHUNKS = 2  # One that it maps, and one that it goes on with.


class ResultNotWritten(Exception):
    """A copy could not write its result, as on a full disk. The message is the system's reason."""


class ForkedCopy:
    """A copy as its parent sees it. Its socket, `turns`, is readable when an answer is ready."""

    def __init__(self, mapper: Mapper, scratch: Path) -> None:
        self.chunks: collections.deque[Work] = collections.deque()  # Given, and not yet taken.
        self.since = 0.0  # When it began the first of them.
        self._inherited = _own_memory(psutil.Process())
        ours, theirs = (io.FileIO(end.detach(), "r+") for end in socket.socketpair())
        with contextlib.ExitStack() as files, theirs:
            self.turns = forking.private(files.enter_context(ours))
            slots = [
                files.enter_context(tempfile.TemporaryFile(buffering=0, dir=scratch))
                for _ in range(MOST_CHUNKS)
            ]
            self._pid = forking.fork(lambda: _serve(mapper, theirs, slots))
            self._files = files.pop_all()
        for slot in slots:
            forking.private(slot)  # From now on, so that later copies do not keep it.
        self._to_fill, self._to_read = itertools.cycle(slots), itertools.cycle(slots)
        self._process = psutil.Process(self._pid)

    def give(self, work: Work, request: bytes) -> None:
        """Hands the copy a chunk. Raises OSError if the copy has ended, or the disk is full."""
        _write(next(self._to_fill), request)
        frames.send(self.turns)
        if not self.chunks:
            self.since = time.monotonic()
        self.chunks.append(work)
        work.away = True

    def take(self) -> int:
        """Fills in its first chunk's answer and gives its size.

        Raises EOFError if the copy has ended, and ResultNotWritten if it could not write.
        """
        if reason := frames.receive(self.turns):
            raise ResultNotWritten(reason.decode())
        data = _read(next(self._to_read))
        work, self.since = self.chunks.popleft(), time.monotonic()
        work.answer, work.away = data, False
        return len(data)

    def memory(self) -> int:
        """What it has taken since it was made."""
        with contextlib.suppress(psutil.Error):
            return max(_own_memory(self._process) - self._inherited, 0)
        return 0

    def kill(self) -> None:
        os.kill(self._pid, signal.SIGKILL)
        forking.reap(self._pid)
        self._files.close()
        for work in self.chunks:
            work.away = False


def _serve(mapper: Mapper, turns: io.RawIOBase, slots: list[io.FileIO]) -> None:
    for slot in itertools.cycle(slots):
        frames.receive(turns)
        _pass_back(slot, answer(mapper, _read(slot)), turns)


def _pass_back(slot: io.RawIOBase, result: bytes, turns: io.RawIOBase) -> None:
    """Writes a result into the file, and tells the parent that it is there, or why it is not."""
    try:
        _write(slot, result)
    except OSError as error:
        # The copy stays alive, or its parent might notice the end before it has read the reason.
        frames.send(turns, str(error.strerror).encode())
    else:
        frames.send(turns)


def _write(slot: io.RawIOBase, data: bytes) -> None:
    slot.seek(0)
    frames.send(slot, data)


def _read(slot: io.RawIOBase) -> bytearray:
    slot.seek(0)
    return frames.receive(slot)


def _own_memory(process: psutil.Process) -> int:
    """Resident bytes, without those of mapped files, which a copy has only once it uses them."""
    memory = process.memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))
