"""Keeps the mapped chunks of a long build, so that a later one can fold them without mapping.

Each attempt appends to a file of its own. The file starts with the format's version and a key for
all that the results depend on. Then come the chunks, each with its place, length and CRC-32. What
is missing, cut short or damaged is mapped again, and a build never fails for its checkpoint.
"""

import contextlib
import io
import logging
import os
import shutil
import struct
import time
import uuid
import zlib
from collections.abc import Callable
from pathlib import Path

from calibfeed_server.builds import forking
from calibfeed_server.pipeline.plan import Chunk
from calibfeed_server.runtime import logs
from calibfeed_server.runtime.settings import GIB, Settings
from calibfeed_server.store import locks

FORMAT_VERSION = 1
# The chunk's source, its first record, its number of records, and whether an error follows them.
_PLACE = struct.Struct("<IQI?")
_ENTRY = struct.Struct(f"<{_PLACE.size}sQI")  # That place, the result's length, and a CRC-32.
# With less free space than this, the checkpoint gives its room to the table.
_RESERVE_BYTES = 1 * GIB


class Checkpoint:
    def __init__(self, folder: Path, key: Callable[[], str], settings: Settings) -> None:
        """`key` is called only if there is something to read or to write."""
        self._folder, self._key, self._settings = folder, key, settings
        self._begins = time.monotonic() + settings.checkpoint_seconds
        self._open = contextlib.ExitStack()
        self._stored: dict[bytes, tuple[io.FileIO, int]] = {}  # By place: a file and an offset.
        self._own: io.FileIO | None = None
        self._size = 0
        self._given_up = False
        with contextlib.suppress(OSError):
            self._open.enter_context(locks.shared(folder))
            for path in folder.iterdir():
                self._index(path)
        if self._stored:
            self._begins = 0.0
            logs.event("build_resumed", dataset=folder.name, chunks=len(self._stored))

    def has(self, chunk: Chunk) -> bool:
        return _place(chunk) in self._stored

    def get(self, chunk: Chunk) -> bytes | None:
        """The chunk's stored result, if it is there and intact."""
        if (found := self._stored.get(place := _place(chunk))) is None:
            return None
        descriptor, offset = found[0].fileno(), found[1]
        with contextlib.suppress(OSError, struct.error):
            _, size, checksum = _ENTRY.unpack(os.pread(descriptor, _ENTRY.size, offset))
            data = os.pread(descriptor, size, offset + _ENTRY.size)
            if zlib.crc32(data, zlib.crc32(place)) == checksum:
                return data
        del self._stored[place]
        logs.event("checkpoint_damaged", level=logging.WARNING, dataset=self._folder.name)
        return None

    def wants(self, chunk: Chunk) -> bool:
        return not self._given_up and time.monotonic() >= self._begins and not self.has(chunk)

    def put(self, chunk: Chunk, data: bytes | bytearray | memoryview) -> None:
        """Stores a result, if the build has run long enough and the disk can spare the room."""
        if not self.wants(chunk):
            return
        place = _place(chunk)
        self._size += len(data)
        try:
            free = shutil.disk_usage(self._settings.cache_dir).free
            if free - len(data) < _RESERVE_BYTES or self._size > self._settings.cache_size:
                self._give_up("the disk or --cache-size has no room for it")
                return
            entry = _ENTRY.pack(place, len(data), zlib.crc32(data, zlib.crc32(place)))
            os.writev(self._file().fileno(), [entry, data])
        except OSError as error:
            self._give_up(str(error))

    def close(self) -> None:
        self._open.close()

    @property
    def _head(self) -> bytes:
        return f"calibfeed checkpoint {FORMAT_VERSION} {self._key()}\n".encode()

    def _file(self) -> io.FileIO:
        if self._own is None:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._open.enter_context(locks.shared(self._folder))
            self._own = self._opened(self._folder / f"{uuid.uuid4().hex}.chunks", "x")
            self._own.write(self._head)
        return self._own

    def _opened(self, path: Path, mode: str) -> io.FileIO:
        file = io.FileIO(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600))
        return self._open.enter_context(forking.private(file))

    def _index(self, path: Path) -> None:
        """Lists the chunks in a file. One of another key or version is removed."""
        if path.lstat().st_uid != os.geteuid():
            return  # Results are pickles, and whoever wrote those would run code as this user.
        file = self._opened(path, "r")
        if file.read(len(self._head)) != self._head:
            file.close()
            path.unlink()
            return
        offset, end = len(self._head), os.fstat(file.fileno()).st_size
        self._size += end
        while offset + _ENTRY.size <= end:
            place, size, _ = _ENTRY.unpack(os.pread(file.fileno(), _ENTRY.size, offset))
            if offset + _ENTRY.size + size <= end:
                self._stored[place] = (file, offset)
            offset += _ENTRY.size + size

    def _give_up(self, reason: str) -> None:
        logs.event(
            "checkpoint_dropped", level=logging.WARNING, dataset=self._folder.name, reason=reason
        )
        self._given_up, self._stored = True, {}
        self.close()
        shutil.rmtree(self._folder, ignore_errors=True)


def _place(chunk: Chunk) -> bytes:
    """Names a chunk by its records, since an outage may cut one shorter than it was before."""
    return _PLACE.pack(chunk.source, chunk.start, len(chunk), chunk.error is not None)
