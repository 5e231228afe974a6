"""Files that callers sent or that a source downloaded, each under the SHA-256 of its bytes."""

import contextlib
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.recipe import check_digest
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.store import locks
from calibfeed_server.store.digests import file_digest
from calibfeed_server.store.scratch import Scratch

_HOLDS_FILE = "held-uploads"
_PIECE_BYTES = 1024**2
# Between an upload and its Prepare no build holds the file yet, and other files may follow it.
_AWAITED_SECONDS = 600.0


class Uploads:
    """The uploads folder. A file's access time is its last use; a write has it hashed again."""

    def __init__(self, root: Path, scratch: Scratch, settings: Settings) -> None:
        self.root = root
        self.settings = settings
        self._scratch = scratch
        self._verified: dict[str, tuple[int, ...]] = {}
        self._arrived: dict[str, float] = {}  # Received here, and not yet used by a build.

    def path(self, digest: str) -> Path:
        return self.root / check_digest(digest)

    def digests(self) -> list[str]:
        return [path.name for path in self.root.glob("[0-9a-f]" * 64)]

    def has(self, digest: str) -> bool:
        """Whether the file is here and intact. A damaged one is removed."""
        try:
            current = self._signature(digest)
            if self._verified.get(digest) != current and file_digest(self.path(digest)) != digest:
                self.path(digest).unlink()
                return False
        except FileNotFoundError:
            return False
        self._verified[digest] = current
        return True

    @contextlib.contextmanager
    def receive(self) -> Iterator["Incoming"]:
        """A file that is kept only if the block commits it."""
        with self._scratch.folder() as folder, (folder / "upload").open("w+b") as file:
            yield Incoming(self, file)

    def adopt(self, path: Path, digest: str) -> None:
        """Take in a file that was just hashed. It is not synced: `has` checks after a crash."""
        self._arrived[digest] = time.monotonic()
        path.replace(self.path(digest))
        with contextlib.suppress(FileNotFoundError):
            self._verified[digest] = self._signature(digest)

    def path_of_start(self, likeness: str) -> Path:
        """Where the start of a file waits after its upload was cut off.

        It is counted, evicted and expired like an upload. No build can read it, since its name
        is not its digest.
        """
        return self.path(hashlib.sha256(f"the start of {likeness}".encode()).hexdigest())

    def hold(self, digests: Collection[str], folder: Path) -> None:
        """Keep every process from removing these files while the scratch `folder` exists."""
        with locks.exclusive(self.root):
            (folder / _HOLDS_FILE).write_text(" ".join(digests))

    def used(self, digests: Iterable[str]) -> None:
        for digest in digests:
            self._arrived.pop(digest, None)
            with contextlib.suppress(OSError):
                path = self.path(digest)
                os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))

    def is_awaited(self, digest: str) -> bool:
        arrived = self._arrived.get(digest)
        return arrived is not None and time.monotonic() - arrived < _AWAITED_SECONDS

    def has_expired(self, arrived: float) -> bool:
        """Whether a file that came at this time of day is past --upload-seconds."""
        seconds = self.settings.upload_seconds
        return seconds is not None and time.time() - arrived > seconds

    def remove(self, digests: Iterable[str]) -> list[str]:
        """Removes these files. Returns those that stay, because a build is reading them."""
        with self.removing() as remove:
            return [digest for digest in digests if not remove(digest)]

    @contextlib.contextmanager
    def removing(self) -> Iterator[Callable[[str], bool]]:
        """Yields a function that removes a file, or returns False if a build holds it."""

        def remove(digest: str) -> bool:
            if digest not in held:
                self.path(digest).unlink(missing_ok=True)
                self._verified.pop(digest, None)
                self._arrived.pop(digest, None)
            return digest not in held

        with locks.exclusive(self.root):
            held: set[str] = set()
            for path in self._scratch.root.glob(f"*/{_HOLDS_FILE}"):
                with contextlib.suppress(FileNotFoundError):
                    held.update(path.read_text().split())
            yield remove

    def _signature(self, digest: str) -> tuple[int, ...]:
        stat = self.path(digest).stat()
        return stat.st_ino, stat.st_size, stat.st_mtime_ns


class Incoming:
    def __init__(self, uploads: Uploads, file: BinaryIO) -> None:
        self.size = 0
        self._uploads = uploads
        self._file = file
        self.path = Path(file.name)
        self._hash = hashlib.sha256()

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    def write(self, data: bytes) -> None:
        self.count(data)
        self.store(data)

    def count(self, data: bytes | memoryview) -> None:
        """Hashes the next bytes and checks the size. It may run while `store` writes them."""
        self.size += len(data)
        check_size(self.size, "The file", self._uploads.settings)
        self._hash.update(data)

    def store(self, data: bytes | memoryview) -> None:
        self._file.write(data)

    def set_aside(self, path: Path) -> None:
        """Keeps the bytes so far under this path, for `go_on_from`."""
        with contextlib.suppress(OSError):  # They only save work.
            self._file.close()
            self.path.replace(path)

    def go_on_from(self, start: Path, others: Iterable[Path]) -> None:
        """Begins with what was set aside, or else with a copy of what another sender has so far."""
        with contextlib.suppress(FileNotFoundError):
            start.replace(self.path)
            with self.path.open("r+b") as taken:
                os.dup2(taken.fileno(), self._file.fileno(), inheritable=False)
        for path in others:
            with contextlib.suppress(FileNotFoundError):
                if path.stat().st_size > self.path.stat().st_size:
                    shutil.copyfile(path, self.path)
        while data := self._file.read(_PIECE_BYTES):
            self.count(data)

    def finish(self, expected: str | None) -> tuple[Path, str]:
        """The complete file, still in its scratch folder, and its digest."""
        if expected not in (None, digest := self.digest):
            raise InvalidRequest(
                f"The bytes received have the digest {digest}, not {expected}. If the file was "
                "being written, try again once it is complete."
            )
        self._file.close()
        return self.path, digest

    def commit(self, expected: str | None = None) -> str:
        """Store the file and return its digest."""
        path, digest = self.finish(expected)
        self._uploads.adopt(path, digest)
        return digest


def check_size(size: int, what: str, settings: Settings) -> None:
    for limit in ("max_upload_bytes", "cache_size"):
        settings.enforce(limit, size, f"{what}, at {size:,} bytes,")
