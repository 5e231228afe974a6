"""A new file that is hashed and sent to the disk while it is written, and not only afterwards."""

import hashlib
import io
import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any


class HashedFile(io.BufferedWriter):
    def __init__(self, path: Path) -> None:
        self._hash = hashlib.sha256()
        self._disk = ThreadPoolExecutor(1)
        self._syncing: Future[None] | None = None
        super().__init__(io.FileIO(path, "w"))

    @property
    def digest(self) -> str:
        """The SHA-256 of all that was written."""
        return self._hash.hexdigest()

    def write(self, data: Any) -> int:
        self._hash.update(data)
        return super().write(data)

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
            super().close()

    def _finish_syncing(self) -> None:
        """Raises the disk's error, which Linux would not report to a later sync."""
        syncing, self._syncing = self._syncing, None
        if syncing:
            syncing.result()
