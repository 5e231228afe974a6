"""Published tables: one folder each, which appears and disappears by a single rename."""

import contextlib
import errno
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from calibfeed.contract.errors import InvalidRequest, NotFound
from calibfeed_server.store import locks
from calibfeed_server.store import manifest as manifests
from calibfeed_server.store.manifest import MANIFEST_FILE, Damaged, Manifest
from calibfeed_server.store.scratch import Scratch, sync

ID_LENGTH = 32
# A file in a pinned table. In a permanent table it is a folder: an earlier calibfeed takes that for
# a pin too, and its `unpin` cannot remove it.
_PIN_FILE = "pinned"
# In a permanent table that has been set aside as damaged.
_PERMANENT_FILE = "permanent"


@dataclass(frozen=True)
class Entry:
    manifest: Manifest
    last_used: float
    pinned: bool
    permanent: bool = False  # Only `rm` removes it. Such a table also counts as pinned.

    @property
    def id(self) -> str:
        return str(self.manifest["id"])


class Size(NamedTuple):
    bytes: int
    permanent: bool


def folder_size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir() if path.name != _PIN_FILE)


def not_found(id: str) -> NotFound:
    return NotFound(
        f"There is no table {id} in the cache. It may have been evicted or removed: prepare its "
        "recipe again. `calibfeed ls` lists the tables."
    )


def expand_prefix(prefix: str, ids: list[str]) -> str:
    matches = sorted({id for id in ids if id.startswith(prefix)})
    if len(matches) > 1:
        shown = ", ".join(matches[:5])
        raise InvalidRequest(f"{len(matches)} ids start with {prefix}: {shown}. Give more of it.")
    if not matches:
        raise not_found(prefix)
    return matches[0]


def is_whole_id(prefix: str) -> bool:
    """Whether this is a whole id, and not only the start of one. Raises if it is neither."""
    if not re.fullmatch(f"[0-9a-f]{{1,{ID_LENGTH}}}", prefix):
        raise InvalidRequest(
            f"{prefix!r:.80} is not a dataset id: those are {ID_LENGTH} lower-case hexadecimal "
            "digits. `calibfeed ls` lists them."
        )
    return len(prefix) == ID_LENGTH


class Tables:
    def __init__(self, root: Path, damaged: Path, scratch: Scratch) -> None:
        self.root = root
        self.damaged = damaged
        self._scratch = scratch

    def folder(self, id: str) -> Path:
        return self.root / id

    def ids(self) -> list[str]:
        names = os.listdir(self.root) if self.root.exists() else []
        return [name for name in names if re.fullmatch("[0-9a-f]{32}", name)]

    def is_pinned(self, id: str) -> bool:
        return (self.folder(id) / _PIN_FILE).exists()

    def is_permanent(self, id: str) -> bool:
        return (self.folder(id) / _PIN_FILE).is_dir()

    def is_damaged_and_permanent(self, id: str) -> bool:
        return (self.damaged / id / _PERMANENT_FILE).exists()

    def files(self, id: str) -> list[str]:
        """The paths of the manifest and of what it vouches for."""
        folder = self.folder(id)
        return [str(folder / name) for name in os.listdir(folder) if name != _PIN_FILE]

    def manifest(self, id: str) -> Manifest:
        try:
            return manifests.parse((self.folder(id) / MANIFEST_FILE).read_bytes(), id)
        except FileNotFoundError:
            raise Damaged(f"{MANIFEST_FILE} is missing") from None

    def entry(self, id: str, manifest: Manifest | None = None) -> Entry:
        """Describes a table. Without its `manifest` this parses one, so call it in a thread."""
        try:
            manifest = manifest or self.manifest(id)
            last_used = self.folder(id).stat().st_mtime
            return Entry(manifest, last_used, self.is_pinned(id), self.is_permanent(id))
        except (Damaged, FileNotFoundError):
            raise not_found(id) from None

    def entries(self) -> list[Entry]:
        """The tables that this version can read, the most recently used first."""
        found = []
        for id in self.ids():
            with contextlib.suppress(NotFound, InvalidRequest):
                found.append(self.entry(id))
        return sorted(found, key=lambda entry: -entry.last_used)

    def sizes(self) -> dict[str, Size]:
        found = {}
        for id in self.ids():
            with contextlib.suppress(FileNotFoundError):
                found[id] = Size(folder_size(self.folder(id)), self.is_permanent(id))
        return found

    def publish(self, sealed: Path, id: str, permanent: bool = False) -> bool:
        """Moves a finished folder into place. Returns False if the table was there already."""
        if permanent:
            (sealed / _PIN_FILE).mkdir()
            sync(sealed)
        elif (self.damaged / id / _PIN_FILE).exists():
            (sealed / _PIN_FILE).touch()
        try:
            sealed.rename(self.folder(id))
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            return False
        sync(self.root)
        if not (self.damaged / id / _PIN_FILE).is_dir():
            (self.damaged / id / _PIN_FILE).unlink(missing_ok=True)
        (self.damaged / id / _PERMANENT_FILE).unlink(missing_ok=True)
        return True

    def touch(self, id: str) -> None:
        with contextlib.suppress(OSError):
            os.utime(f"{self.root}/{id}")

    def pin(self, id: str, pinned: bool) -> None:
        """Sets or removes a table's pin. A permanent table stays as it is."""
        with self._changing_pin(id) as pin:
            if pinned:
                pin.touch()
            elif not pin.is_dir():
                pin.unlink(missing_ok=True)

    def make_permanent(self, id: str) -> None:
        with self._changing_pin(id) as pin:
            if not pin.is_dir():
                with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                    pin.unlink()
                pin.mkdir(exist_ok=True)

    @contextlib.contextmanager
    def _changing_pin(self, id: str) -> Iterator[Path]:
        folder = self.folder(id)
        try:
            # Locked, so that it does not come between an eviction's look at the pin and its end.
            with locks.shared(folder):
                before = folder.stat()
                yield folder / _PIN_FILE
                os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))  # Not a use.
                sync(folder)
        except FileNotFoundError:
            raise not_found(id) from None

    def remove(self, id: str) -> None:
        # No new folder is made for this, so that it works on a full disk.
        grave = self._scratch.root / uuid.uuid4().hex
        folder = self.folder(id)
        if not folder.exists() and self.is_damaged_and_permanent(id):
            folder = self.damaged / id
        try:
            folder.rename(grave)
        except FileNotFoundError:
            raise not_found(id) from None
        shutil.rmtree(grave, ignore_errors=True)

    def set_aside(self, id: str, reason: Damaged) -> None:
        """Keeps a damaged table for the operator until its room is needed, or `rm` if permanent."""
        if not self.folder(id).exists():
            return
        shutil.rmtree(self.damaged / id, ignore_errors=True)
        with contextlib.suppress(FileNotFoundError):
            self.folder(id).rename(self.damaged / id)
            if (pin := self.damaged / id / _PIN_FILE).is_dir():
                (self.damaged / id / _PERMANENT_FILE).touch()
                pin.rmdir()  # An earlier calibfeed that builds this id expects a file there.
            manifests.report_damage(id, reason)
