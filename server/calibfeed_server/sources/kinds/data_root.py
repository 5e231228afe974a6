"""data://NAME: files, folders and globs on the server, confined to --data-root."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cachetools import LRUCache

from calibfeed.contract import globs
from calibfeed.contract.errors import InvalidRequest, NotFound, Unauthorized
from calibfeed.contract.media_files import media_beside, media_kind, mentioned_names
from calibfeed.contract.recipe import Source
from calibfeed_server.sources.access import Access
from calibfeed_server.sources.kinds.base import ResolvedSource, refuse_repository_options
from calibfeed_server.sources.kinds.file_sets import FileSet
from calibfeed_server.sources.media import changed_during_build
from calibfeed_server.sources.shard import Shard
from calibfeed_server.store.digests import file_digest, signature

_SETTLED_SECONDS = 2.0

# Digests by path and signature. Reading the memo's note on each file of a folder takes long.
_recent: LRUCache[tuple[str, str], str] = LRUCache(100_000)
_recent_lock = threading.Lock()


class ServerFile(NamedTuple):
    path: Path
    digest: str


class ServerFiles(FileSet):
    may_change = True

    def shards(self, files: dict[str, ServerFile], access: Access) -> dict[str, Shard]:
        return {name: Shard.local(name, file.path) for name, file in files.items()}

    def check_unchanged(self, access: Access) -> None:
        states = {name: state for name, (state, _) in self.states.items()}
        for name, file in (self.files | states).items():
            if file.path.resolve() != file.path or hashed(file.path, access) != file:
                raise changed_during_build(name)


def resolve(source: Source, access: Access) -> ResolvedSource:
    def mentions(path: Path) -> list[str]:
        key = ["media names", hashed(path, access).digest]
        if remembered := access.memo.get(key):
            return list(remembered.value)
        access.memo.put(key, names := mentioned_names(path))
        return names

    refuse_repository_options(source, "revision")
    found = _Search(source.label, access)
    paths = found.paths
    if not found.is_folder:  # A file or a glob also gets the images and clips beside it.
        data = {name: path for name, path in paths.items() if not media_kind(name)}
        for name in media_beside(found.base, data, mentions):
            with contextlib.suppress(Unauthorized):  # The record that names it is a bad row.
                paths[name] = found.real(found.base / name)
    return ServerFiles.resolve(source, sorted(paths), lambda name: hashed(paths[name], access), [])


def files(address: str, access: Access) -> list[tuple[str, Path, str]]:
    """Each file's relative name, real path and digest, in the order of their names."""
    paths = _Search(address, access).paths
    return [(name, *hashed(paths[name], access)) for name in sorted(paths)]


def hashed(path: Path, access: Access) -> ServerFile:
    """The file with its digest, which is remembered for as long as the file is untouched."""
    try:
        state = str(path), signature(path)
        with _recent_lock:
            if digest := _recent.get(state):
                return ServerFile(path, digest)
        key = ["file", state[0], *state[1]]
        if remembered := access.memo.get(key):
            digest = str(remembered.value)
        else:
            digest = file_digest(path)
            # A second write within one tick of the file system's clock would keep the signature.
            if time.time() - path.stat().st_ctime <= _SETTLED_SECONDS:
                return ServerFile(path, digest)
            access.memo.put(key, digest)
        with _recent_lock:
            _recent[state] = digest
    except OSError as error:
        raise InvalidRequest(f"{path.name} cannot be read: {error.strerror}.") from None
    return ServerFile(path, digest)


class _Search:
    """Finds an address's files. It checks each step first, so it lists nothing outside the root."""

    def __init__(self, address: str, access: Access) -> None:
        if access.settings.data_root is None:
            raise Unauthorized(
                f"{address:.200} needs a server that was started with --data-root. For a file of "
                "your own, pass its path."
            )
        self._outside = f"{address!r:.200} leads outside the server's --data-root."
        name = address.removeprefix("data://")
        parts = [part for part in name.split("/") if part not in ("", ".")]
        if name.startswith("/") or ".." in parts or "\0" in name:
            raise Unauthorized(self._outside)
        try:
            self._root = start = access.settings.data_root.resolve()
            # What exists is taken literally, even if it has brackets in its name.
            while parts and (os.path.lexists(start / parts[0]) or not globs.is_glob(parts[0])):
                start /= parts.pop(0)
                self.real(start)
            is_file = not parts and start.is_file()
            self.is_folder = not parts and not is_file
            self.base = start.parent if is_file else start  # Where the names of `paths` start.
            self.paths = {start.name: self.real(start)} if is_file else self._glob(parts or ["**"])
        except (OSError, RuntimeError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or "its name or a link in it is not valid"
            raise InvalidRequest(f"{address!r:.200} cannot be read: {cause}.") from None
        if not self.paths:
            raise NotFound(f"{address!r:.200} names no file under the server's --data-root.")

    def real(self, path: Path) -> Path:
        """The path without links. Raises Unauthorized if that lies outside the root."""
        real = path.resolve()
        if not real.is_relative_to(self._root):
            raise Unauthorized(self._outside)
        return real

    def _glob(self, parts: list[str]) -> dict[str, Path]:
        wanted = globs.matcher(["/".join(parts)])
        depth = len(parts) + (parts[-1] == "**")
        leads_on = globs.matcher(["/".join(parts[:count]) for count in range(1, depth)])

        def walk(folder: Path, prefix: str, above: tuple[Path, ...]) -> Iterator[tuple[str, Path]]:
            if (here := self.real(folder)) in above or not folder.is_dir():
                return
            for child in here.iterdir():
                name = prefix + child.name
                if wanted(name):
                    # Below a folder without links, only a link needs the slow search for its end.
                    real = self.real(child) if os.path.islink(child) else child
                    if os.path.isfile(real):
                        yield name, real
                        continue
                if leads_on(name) and child.is_dir():
                    yield from walk(child, f"{name}/", (*above, here))

        return dict(walk(self.base, "", ()))
