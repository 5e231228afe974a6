"""Work in progress. It lives in `tmp/`, on the cache's own file system, until a rename."""

import asyncio
import contextlib
import os
import shutil
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import TypeVar

from calibfeed_server.store import locks

T = TypeVar("T")

# A folder is made before it is locked, so a new one is not taken for a leftover.
_LOCKED_WITHIN_SECONDS = 5.0
# Without file locks, only age shows that a folder's owner is dead.
_ABANDONED_AFTER_SECONDS = 86400.0


class Scratch:
    def __init__(self, root: Path) -> None:
        self.root = root

    @contextlib.contextmanager
    def folder(self) -> Iterator[Path]:
        """An empty folder that `sweep` leaves alone for as long as this process lives."""
        path = self.root / uuid.uuid4().hex
        path.mkdir(parents=True)
        try:
            with locks.shared(path):
                yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def sweep(self) -> None:
        """Remove what dead processes left."""
        for path in list(self.root.glob("[0-9a-f]" * 32)):
            with contextlib.suppress(FileNotFoundError):
                age = time.time() - path.stat().st_mtime
                if age < _LOCKED_WITHIN_SECONDS and not any(path.iterdir()):
                    continue
                with locks.unused(path, without_locks=age > _ABANDONED_AFTER_SECONDS) as dead:
                    if dead:
                        shutil.rmtree(path, ignore_errors=True)


@contextlib.asynccontextmanager
async def closed_in_thread(scratch: contextlib.AbstractContextManager[T]) -> AsyncIterator[T]:
    """Enters a scratch folder or file on the event loop, and has a thread remove it."""
    stack = contextlib.ExitStack()
    try:
        yield stack.enter_context(scratch)
    finally:
        await asyncio.shield(asyncio.to_thread(stack.close))


def sync(path: Path | str) -> None:
    """Make a file's bytes, or a folder's names, survive a power cut."""
    with locks.opened(path) as descriptor:
        os.fsync(descriptor)
