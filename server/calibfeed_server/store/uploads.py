"""Files that callers sent or that a source downloaded, each under the SHA-256 of its bytes."""

import contextlib
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from calibfeed.errors import InvalidRequest
from calibfeed.recipe import check_digest
from calibfeed_server.settings import Settings
from calibfeed_server.store.scratch import Scratch


class Uploads:
    def __init__(self, root: Path, scratch: Scratch, settings: Settings) -> None:
        self.root = root
        self.settings = settings
        self._scratch = scratch

    def path(self, digest: str) -> Path:
        return self.root / check_digest(digest)

    def has(self, digest: str) -> bool:
        return self.path(digest).exists()

    @contextlib.contextmanager
    def receive(self) -> Iterator["Incoming"]:
        """A file that is kept only if the block commits it."""
        with self._scratch.folder() as folder, (folder / "upload").open("wb") as file:
            yield Incoming(self, file)


class Incoming:
    def __init__(self, uploads: Uploads, file: BinaryIO) -> None:
        self.size = 0
        self._uploads = uploads
        self._file = file
        self._hash = hashlib.sha256()

    def write(self, data: bytes) -> None:
        self.size += len(data)
        self._uploads.settings.enforce("max_upload_bytes", self.size, "The file")
        self._hash.update(data)
        self._file.write(data)

    def commit(self, expected: str | None = None) -> str:
        """Store the file and return its digest.

        It is not synced: a build checks each upload's digest, unless this process wrote the file.
        """
        digest = self._hash.hexdigest()
        if expected not in (None, digest):
            raise InvalidRequest(
                f"The bytes received have the digest {digest}, not {expected}. If the file was "
                "being written, try again once it is complete."
            )
        self._file.close()
        Path(self._file.name).replace(self._uploads.path(digest))
        return digest
