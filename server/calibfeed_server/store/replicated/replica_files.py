"""Uploads and remembered facts that replicas share through the store."""

import contextlib
import logging
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from calibfeed.contract.errors import CalibfeedError, InvalidRequest, NotFound
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.store import locks
from calibfeed_server.store.local import memo
from calibfeed_server.store.local.memo import Memo, Remembered
from calibfeed_server.store.local.uploads import Uploads
from calibfeed_server.store.replicated.object_store import ObjectStore
from calibfeed_server.store.scratch import Scratch

log = logging.getLogger(__name__)

# After a failure, calls that can do without the store do not wait for it again so soon.
_LEFT_ALONE_SECONDS = 5.0


class ReplicaUploads(Uploads):
    """Uploads that go to the store before they are answered, so that any replica can use them."""

    def __init__(
        self, root: Path, scratch: Scratch, settings: Settings, store: ObjectStore
    ) -> None:
        super().__init__(root, scratch, settings)
        self._store = store

    def has(self, digest: str) -> bool:
        if super().has(digest):
            return True
        if not self._store.bucket.head(f"uploads/{digest}"):
            return False
        # The ranks of a job ask at once, and one copy will do.
        with locks.between_threads(self.path(digest)):
            return super().has(digest) or self._copy_here(digest)

    def _copy_here(self, digest: str) -> bool:
        key = f"uploads/{digest}"
        try:
            with self.receive() as incoming:
                for piece in self._store.bucket.pieces(key):
                    incoming.write(piece)
                super().adopt(*incoming.finish(digest))
        except NotFound:
            return False
        except InvalidRequest:
            self._store.bucket.delete([key])  # It is damaged, and the caller will send it again.
            return False
        return True

    def adopt(self, path: Path, digest: str) -> None:
        self._store.bucket.write(f"uploads/{digest}", path)
        super().adopt(path, digest)

    def remove(self, digests: Iterable[str]) -> list[str]:
        digests = list(digests)
        self._store.bucket.delete([f"uploads/{digest}" for digest in digests])
        return super().remove(digests)


class ReplicaMemo(Memo):
    """Notes that replicas share. A copy keeps its original's time, so all expire together."""

    def __init__(self, root: Path, scratch: Scratch, store: ObjectStore) -> None:
        super().__init__(root, scratch)
        self._store = store

    def get_shared(self, key: Any, fresh_for: float = math.inf) -> Remembered | None:
        own = self.get(key)
        if own and own.age < fresh_for:
            return own
        with _only_warning(), self._store.outage.attempt(_LEFT_ALONE_SECONDS):
            theirs = memo.decode(self._store.bucket.read(_key(key)) or b"")
            if theirs and (own is None or theirs.written > own.written):
                self._write(key, theirs)
                return theirs
        return own

    def put_shared(self, key: Any, value: Any, fresh_for: float = math.inf) -> Any:
        self.get_shared(key, fresh_for)
        value = super().put_shared(key, value, fresh_for)
        if remembered := self.get(key):
            with _only_warning(), self._store.outage.attempt(_LEFT_ALONE_SECONDS):
                self._store.bucket.write(_key(key), memo.encode(remembered))
        return value


@contextlib.contextmanager
def _only_warning() -> Iterator[None]:
    try:
        yield
    except CalibfeedError as error:
        log.warning("Going on with this replica's own notes. %s", error)


def _key(key: Any) -> str:
    return f"memo/{memo.file_name(key)}"
