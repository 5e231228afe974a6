"""Where the files of live tables are kept: a folder, or a bucket. All calls block."""

import contextlib
import os
import shutil
import uuid
from pathlib import Path
from typing import Protocol

from calibfeed.contract.errors import NotFound
from calibfeed_server.store.replicated.object_store import ObjectStore
from calibfeed_server.store.scratch import sync

LIVE_FOLDER = "live"


class Shelf(Protocol):
    """Files that are written once, and appear whole and durable."""

    def create(self, name: str, data: bytes) -> bool:
        """Writes a file unless there is one of that name. Returns whether it did."""

    def read(self, name: str, last: int | None = None) -> bytes | None:
        """A file, or its `last` bytes. None if it is not there."""

    def has(self, name: str) -> bool: ...

    def names(self, folder: str) -> list[str]: ...

    def settle(self, folder: str) -> None:
        """Makes files durable whose writer may have been killed before it could."""

    def remove(self, name: str) -> None: ...

    def remove_folder(self, folder: str) -> None: ...


class FolderShelf:
    def __init__(self, cache_root: Path) -> None:
        self._root = cache_root / LIVE_FOLDER

    def create(self, name: str, data: bytes) -> bool:
        path = self._root / name
        if not (folder := path.parent).exists():
            folder.mkdir(parents=True, exist_ok=True)
            for above in (folder.parent, self._root, self._root.parent):
                sync(above)
        # The draft of a killed server stays until its folder goes.
        draft = folder / f".{uuid.uuid4().hex}"
        try:
            with draft.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.link(draft, path)
            sync(folder)
        except (FileExistsError, FileNotFoundError):  # The second is a table being removed.
            return False
        finally:
            draft.unlink(missing_ok=True)
        return True

    def read(self, name: str, last: int | None = None) -> bytes | None:
        with contextlib.suppress(FileNotFoundError), (self._root / name).open("rb") as file:
            if last is not None:
                file.seek(max(0, file.seek(0, os.SEEK_END) - last))
            return file.read()
        return None

    def has(self, name: str) -> bool:
        return (self._root / name).exists()

    def names(self, folder: str) -> list[str]:
        with contextlib.suppress(FileNotFoundError):
            return [name for name in os.listdir(self._root / folder) if name[0] != "."]
        return []

    def settle(self, folder: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            sync(self._root / folder)

    def remove(self, name: str) -> None:
        (self._root / name).unlink(missing_ok=True)
        self.settle(name.rpartition("/")[0])

    def remove_folder(self, folder: str) -> None:
        shutil.rmtree(self._root / folder, ignore_errors=True)


class BucketShelf:
    def __init__(self, store: ObjectStore) -> None:
        self._store = store

    def create(self, name: str, data: bytes) -> bool:
        return self._store.bucket.write_if(f"{LIVE_FOLDER}/{name}", data, None)

    def read(self, name: str, last: int | None = None) -> bytes | None:
        options = {} if last is None else {"range": {"suffix": last}}
        with contextlib.suppress(NotFound):
            return b"".join(self._store.bucket.pieces(f"{LIVE_FOLDER}/{name}", **options))
        return None

    def has(self, name: str) -> bool:
        return self._store.bucket.head(f"{LIVE_FOLDER}/{name}") is not None

    def names(self, folder: str) -> list[str]:
        found = self._store.bucket.list(f"{LIVE_FOLDER}/{folder}")
        return [stored.key.rpartition("/")[2] for stored in found]

    def settle(self, folder: str) -> None:
        """An object that can be seen is durable."""

    def remove(self, name: str) -> None:
        self._store.bucket.delete([f"{LIVE_FOLDER}/{name}"])

    def remove_folder(self, folder: str) -> None:
        for name in self.names(folder):
            self.remove(f"{folder}/{name}")
