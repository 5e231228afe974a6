"""The names and tags of a cache folder, in a file that is replaced under a lock."""

from pathlib import Path

from calibfeed_server.store import locks
from calibfeed_server.store.catalog import CATALOG_FILE, Catalog, Change, decode
from calibfeed_server.store.scratch import Scratch, sync


class LocalCatalog:
    def __init__(self, root: Path, scratch: Scratch) -> None:
        self._path = root / CATALOG_FILE
        self._scratch = scratch

    def read(self) -> Catalog:
        try:
            return decode(self._path.read_bytes(), str(self._path))
        except FileNotFoundError:
            return Catalog()

    def update(self, change: Change) -> tuple[Catalog, Catalog]:
        root = self._path.parent
        root.mkdir(parents=True, exist_ok=True)
        with locks.between_threads(self._path), locks.exclusive(root):
            before = self.read()
            if (after := change(before)) != before:
                with self._scratch.folder() as folder:
                    (folder / CATALOG_FILE).write_bytes(after.encode())
                    sync(folder / CATALOG_FILE)
                    (folder / CATALOG_FILE).replace(self._path)
                sync(root)
        return before, after
