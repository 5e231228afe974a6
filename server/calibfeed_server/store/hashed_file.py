"""A new file that is hashed and sent to the disk while it is written, and not only afterwards."""

import collections
import hashlib
import io
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

# When a write returns, at most this waits for the thread. It is about two of a table's batches.
_MOST_WAITING_BYTES = 10 * 1024**2


class HashedFile(io.BufferedWriter):
    def __init__(self, path: Path, has_spare_core: Callable[[], bool] = lambda: False) -> None:
        """While there is a spare core, a thread hashes and writes.

        So what was given to `write` must not be changed, and an error may come from a later call.
        """
        self._hash = hashlib.sha256()
        self._size = 0
        self._has_spare_core = has_spare_core
        self._storing = ThreadPoolExecutor(1)
        self._waiting: collections.deque[tuple[Future[None], int]] = collections.deque()
        self._disk = ThreadPoolExecutor(1)
        self._syncing: Future[None] | None = None
        super().__init__(io.FileIO(path, "w"))

    @property
    def digest(self) -> str:
        """The SHA-256 of all that was written."""
        self._catch_up()
        return self._hash.hexdigest()

    def tell(self) -> int:
        return self._size

    def write(self, data: Any) -> int:
        size = memoryview(data).nbytes
        if self._has_spare_core():
            self._waiting.append((self._storing.submit(self._store, data), size))
            self._catch_up(_MOST_WAITING_BYTES)
        else:
            self._catch_up()
            self._store(data)
        self._size += size
        return size

    def _store(self, data: Any) -> None:
        self._hash.update(data)
        super().write(data)

    def _catch_up(self, most_left: int = 0) -> None:
        """Waits until the thread has at most so many bytes left, and raises any error of its."""
        while sum(size for _, size in self._waiting) > most_left:
            self._waiting.popleft()[0].result()

    def start_syncing(self) -> None:
        """Has the disk take what was written, unless it is busy, so that a last sync is short."""
        if self._syncing is None or self._syncing.done():
            self._finish_syncing()
            self._syncing = self._disk.submit(os.fsync, self.fileno())

    def close(self) -> None:
        try:
            self._catch_up()
            self._finish_syncing()
        finally:
            self._storing.shutdown()
            self._disk.shutdown()
            super().close()

    def _finish_syncing(self) -> None:
        """Raises the disk's error, which Linux would not report to a later sync."""
        syncing, self._syncing = self._syncing, None
        if syncing:
            syncing.result()
