"""Where the files of live tables are kept: a folder, or a bucket. All calls block."""

import contextlib
import os
import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from calibfeed.contract.errors import NotFound
from calibfeed_server.store.live.durable_writes import write_durably
from calibfeed_server.store.replicated.object_store import ObjectStore
from calibfeed_server.store.scratch import sync

LIVE_FOLDER = "live"
_NEW = os.O_CREAT | os.O_EXCL


class Draft(Protocol):
    """A file's bytes, ready to appear in a folder."""

    @property
    def data(self) -> bytes: ...

    def prepare(self) -> None:
        """Writes the bytes under a hidden name, once. `place` calls it if nobody has."""

    def place(self, name: str) -> bool:
        """Gives it this name unless a file has that. Returns whether it did."""

    def discard(self) -> None:
        """Frees what the draft holds. A file that was placed stays."""


class Shelf(Protocol):
    """Files that are written once, and appear whole and durable."""

    def draft(self, folder: str, data: bytes) -> Draft:
        """Makes a draft, without any I/O yet."""

    def read(self, name: str, last: int | None = None) -> bytes | None:
        """A file, or its `last` bytes. None if it is not there."""

    def has(self, name: str) -> bool: ...

    def names(self, folder: str) -> list[str]: ...

    def settle(self, folder: str) -> None:
        """Makes files durable whose writer may have been killed before it could."""

    def remove(self, name: str) -> None: ...

    def remove_folder(self, folder: str) -> None: ...


def create(shelf: Shelf, name: str, data: bytes) -> bool:
    """Writes a file, unless there is one of that name. Returns whether it did."""
    folder, _, last = name.rpartition("/")
    draft = shelf.draft(folder, data)
    try:
        return draft.place(last)
    finally:
        draft.discard()


class _DraftFile:
    """A hidden file in its folder. That of a killed server stays until the folder goes.

    It makes few system calls, since after each its thread waits for the event loop's GIL.
    """

    def __init__(self, root: Path, folder: str, data: bytes) -> None:
        self._root, self._folder = root, f"{root}/{folder}"
        self.data = data
        self._path: str | None = None

    def prepare(self) -> None:
        if self._path:
            return
        self._path = f"{self._folder}/.{uuid.uuid4().hex}"
        try:
            write_durably(self._path, self.data, _NEW)
        except FileNotFoundError:
            with contextlib.suppress(FileNotFoundError):  # The table is being removed.
                os.makedirs(self._folder, exist_ok=True)
                for above in (Path(self._folder).parent, self._root, self._root.parent):
                    sync(above)
                write_durably(self._path, self.data, _NEW)

    def place(self, name: str) -> bool:
        self.prepare()
        try:
            os.link(str(self._path), f"{self._folder}/{name}")
            self.discard()
            sync(self._folder)
        except (FileExistsError, FileNotFoundError):  # The second is a table being removed.
            return False
        return True

    def discard(self) -> None:
        if path := self._path:
            self._path = None
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)


@dataclass(frozen=True)
class _DraftObject:
    store: ObjectStore
    folder: str
    data: bytes

    def prepare(self) -> None:
        """An object is sent together with its name."""

    def place(self, name: str) -> bool:
        return self.store.bucket.write_if(f"{LIVE_FOLDER}/{self.folder}/{name}", self.data, None)

    def discard(self) -> None:
        """It is only in memory."""


class FolderShelf:
    def __init__(self, cache_root: Path) -> None:
        self._root = cache_root / LIVE_FOLDER

    def draft(self, folder: str, data: bytes) -> Draft:
        return _DraftFile(self._root, folder, data)

    def path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def read(self, name: str, last: int | None = None) -> bytes | None:
        with contextlib.suppress(FileNotFoundError), (self._root / name).open("rb") as file:
            if last is not None:
                file.seek(max(0, file.seek(0, os.SEEK_END) - last))
            return file.read()
        return None

    def has(self, name: str) -> bool:
        try:
            os.stat(self.path(name))
        except FileNotFoundError:  # No other error may pass for a table's removal.
            return False
        return True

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

    def draft(self, folder: str, data: bytes) -> Draft:
        return _DraftObject(self._store, folder, data)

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
