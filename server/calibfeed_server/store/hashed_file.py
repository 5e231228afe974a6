"""A new file that is hashed and sent to the disk while it is written, and not only afterwards."""

import collections
import hashlib
import io
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

# When a write returns, at most this waits to be hashed. It is about two of a table's batches.
_MOST_UNHASHED_BYTES = 10 * 1024**2


class HashedFile(io.BufferedWriter):
    def __init__(self, path: Path, has_spare_core: Callable[[], bool] = lambda: False) -> None:
        """While there is a spare core, a thread hashes. So what was written must not be changed."""
        self._hash = hashlib.sha256()
        self._has_spare_core = has_spare_core
        self._hasher = ThreadPoolExecutor(1)
        self._unhashed: collections.deque[tuple[Future[None], int]] = collections.deque()
        self._disk = ThreadPoolExecutor(1)
        self._syncing: Future[None] | None = None
        super().__init__(io.FileIO(path, "w"))

    @property
    def digest(self) -> str:
        """The SHA-256 of all that was written."""
        self._await_hashing(0)
        return self._hash.hexdigest()

    def write(self, data: Any) -> int:
        if self._has_spare_core():
            self._unhashed.append((self._hasher.submit(self._hash.update, data), len(data)))
            written = super().write(data)
            self._await_hashing(_MOST_UNHASHED_BYTES)
            return written
        self._await_hashing(0)
        self._hash.update(data)
        return super().write(data)

    def _await_hashing(self, most_left: int) -> None:
        while sum(size for _, size in self._unhashed) > most_left:
            self._unhashed.popleft()[0].result()

    def start_syncing(self) -> None:
        """Has the disk take what was written, unless it is busy, so that a last sync is short."""
        if self._syncing is None or self._syncing.done():
            self._finish_syncing()
            self._syncing = self._disk.submit(os.fsync, self.fileno())

    def close(self) -> None:
        try:
            self._finish_syncing()
        finally:
            self._disk.shutdown()
            self._hasher.shutdown()
            super().close()

    def _finish_syncing(self) -> None:
        """Raises the disk's error, which Linux would not report to a later sync."""
        syncing, self._syncing = self._syncing, None
        if syncing:
            syncing.result()
