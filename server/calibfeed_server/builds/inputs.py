"""A build's files: those in the cache are held, and those read in place are watched."""

import os
from collections.abc import Iterable
from pathlib import Path

from calibfeed.contract.digests import signature_of
from calibfeed.contract.errors import InvalidRequest, NotFound
from calibfeed.contract.recipe import File, Recipe
from calibfeed_server.builds.identity import callers_files
from calibfeed_server.store.digests import file_digest
from calibfeed_server.store.local.uploads import Uploads


class Inputs:
    """The files that one recipe reads. Its methods touch the disk, so call them in a thread."""

    def __init__(self, recipe: Recipe, uploads: Uploads) -> None:
        files = callers_files(recipe)
        self.digests = list(dict.fromkeys(file.digest for file in files if not file.local_path))
        self._size = sum({file.digest: file.size for file in files if not file.local_path}.values())
        self._in_place = [file for file in files if file.local_path]
        self._signatures: list[str] = []
        self._uploads = uploads

    def missing(self) -> list[str]:
        return [digest for digest in self.digests if not self._uploads.has(digest)]

    def check_total_size(self) -> None:
        """Raises if the cache cannot hold all the uploads at once, as their build needs."""
        what = f"The size of the recipe's files, at {self._size:,} bytes together,"
        self._uploads.settings.enforce("cache_size", self._size, what)

    def hold(self, folder: Path, downloads: Iterable[str]) -> list[str]:
        """Keeps uploads and downloads while the scratch `folder` exists. Returns `missing()`."""
        # A download that is gone is held too, since the worker fetches it again.
        if held := [*self.digests, *downloads]:
            self._uploads.hold(held, folder)
        return self.missing()

    def check_before(self) -> None:
        self._signatures = [_signature(file) for file in self._in_place]
        for file, now in zip(self._in_place, self._signatures, strict=True):
            if now != file.local_signature and file_digest(Path(file.local_path)) != file.digest:
                raise _changed(file)

    def check_after(self) -> None:
        for file, before in zip(self._in_place, self._signatures, strict=True):
            if _signature(file) != before:
                raise _changed(file)


def _signature(file: File) -> str:
    try:
        return signature_of(os.stat(file.local_path))
    except FileNotFoundError:
        raise NotFound(f"{file.local_path} was removed before it could be read.") from None


def _changed(file: File) -> InvalidRequest:
    return InvalidRequest(
        f"{file.local_path} changed while it was being read. Try again once it is complete."
    )
