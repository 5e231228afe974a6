"""A recipe as the caller wrote it, to one that a server can read."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from calibfeed.contract.errors import InvalidRequest, NotFound, Unavailable
from calibfeed.contract.recipe import File, Files, Recipe, Source
from calibfeed.contract.wire.recipes import MANY_FILES
from calibfeed.prepare.digests import DigestMemo, Hashing
from calibfeed.prepare.listing import Listing
from calibfeed.prepare.listing_memo import ListingMemo
from calibfeed.prepare.memory_rows import write_rows
from calibfeed.prepare.paths import add_media, could_be_name, data_files, local_path, names_to_send
from calibfeed.prepare.tokenizers import save_tokenizer, tokenizer_files, tokenizer_label
from calibfeed.transport.connection import cache_dir


def anchor(recipe: Recipe, is_preset: Callable[[str], bool]) -> Recipe:
    """Settles what each string means: a local one becomes an absolute `Path`."""
    sources = [_anchor_source(source, is_preset) for source in recipe.all_sources]
    return recipe.with_all_sources(sources, tokenizer=_anchored(recipe.tokenizer))


class StagingArea(contextlib.ExitStack):
    """Knows where the files of a recipe lie, and removes the temporary ones at its end."""

    def __init__(self, *, in_place: bool, hashing: Hashing | None = None) -> None:
        super().__init__()
        self.memo = DigestMemo(cache_dir(), hashing)
        self._in_place = in_place
        self._paths: dict[str, Path] = {}
        self._listed: list[tuple[Files, Listing]] = []

    @property
    def paths(self) -> dict[str, Path]:
        """Where each staged file lies, by its digest. A cache hit has no need to work that out."""
        while self._listed:
            files, found = self._listed.pop()
            for file, name in zip(files.files, names_to_send(found), strict=True):
                self._paths[file.digest] = Path(found.real(name))
        return self._paths

    def add(self, anchored: Recipe) -> Recipe:
        """The same recipe with `Files` for everything of the caller's."""
        try:
            tokenizer = self._tokenizer(anchored.tokenizer, anchored.trust_remote_code)
            sources = [
                self._source(source, _may_be_processor(tokenizer))
                for source in anchored.all_sources
            ]
        except OSError as error:
            raise unreadable(error) from None
        return anchored.with_all_sources(sources, tokenizer=tokenizer)

    def _source(self, source: Source, for_processor: bool) -> Source:
        if isinstance(source.path, Path):
            found = data_files(source.path)
            if for_processor and not os.path.isdir(source.path):
                add_media(found, self.memo.mentions)
            files = self._listed_files(_unicode(str(source.path)), found)
            self._listed.append((files, found))
            return replace(source, path=files)
        if source.rows is None:
            return source
        rows: Any = source.rows
        if isinstance(rows, Mapping) and source.split in rows:
            rows, source = rows[source.split], replace(source, split=None)
        path = self._temporary_folder() / "rows.jsonl"
        write_rows(rows, path)
        files = self._files("rows", {path.name: path}, lasting=False)
        return replace(source, path=files, rows=None)

    def _tokenizer(self, tokenizer: Any, with_code: bool) -> str | Files:
        if isinstance(tokenizer, (str, Files)):
            return tokenizer
        if isinstance(tokenizer, Path):
            return self._files(str(tokenizer), tokenizer_files(tokenizer, with_code=with_code))
        saved = save_tokenizer(tokenizer, self._temporary_folder())
        return self._files(tokenizer_label(tokenizer), saved, lasting=False)

    def _files(self, label: str, found: dict[str, Path], *, lasting: bool = True) -> Files:
        files = []
        for name, given in found.items():
            path = given.resolve()
            files.append(self._hashed(name, path, lasting=lasting))
            self._paths[files[-1].digest] = path
        return Files(_unicode(label), tuple(files))

    def _listed_files(self, label: str, found: Listing) -> Files:
        """A source's files. Of many, only those that were touched since the last call are read."""
        if len(found) < MANY_FILES:
            names = names_to_send(found)
            return Files(label, tuple(self._hashed(name, Path(found.real(name))) for name in names))
        memo = ListingMemo(cache_dir(), label, found, in_place=self._in_place)
        if unchanged := memo.unchanged():
            return unchanged
        known, files, doubtful = memo.untouched(), [], []
        for name in names_to_send(found):
            real, signature = found.real(name), found.signature(name)
            if name in known:
                files.append(self._file(name, *known[name], real, signature))
                continue
            files.append(self._hashed(name, path := Path(real)))
            if self.memo.settled.get(path) != signature:
                doubtful.append(name)
        return memo.save(Files(label, tuple(files)), doubtful)

    def _hashed(self, name: str, path: Path, *, lasting: bool = True) -> File:
        digest, size = self.memo.digest(path, lasting=lasting)
        return self._file(name, digest, size, str(path), self.memo.settled.get(path, ""))

    def _file(self, name: str, digest: str, size: int, path: str, signature: str) -> File:
        # A path that protobuf cannot carry is uploaded instead.
        local = (path, signature) if self._in_place and _unicode(path) == path else ()
        return File(_unicode(name), digest, size, *local)

    def _temporary_folder(self) -> Path:
        return Path(self.enter_context(tempfile.TemporaryDirectory(prefix="calibfeed-")))


def unreadable(error: OSError) -> Exception:
    if error.filename is None:
        return Unavailable(
            f"The data could not be staged: {error}. Check its disk, and the room in "
            f"{tempfile.gettempdir()} (TMPDIR)."
        )
    kind = NotFound if isinstance(error, FileNotFoundError) else InvalidRequest
    return kind(
        f"{error.filename} cannot be read: {error.strerror}. Check the path and its rights."
    )


def _may_be_processor(tokenizer: str | Files) -> bool:
    """Whether the tokenizer may also take media. Of a Hub id, only the server knows."""
    if isinstance(tokenizer, str):
        return True
    return any(file.name.endswith("processor_config.json") for file in tokenizer.files)


def _anchor_source(source: Source, is_preset: Callable[[str], bool]) -> Source:
    given, path = source.path, _anchored(source.path)
    if isinstance(path, Path) and could_be_name(given) and is_preset(str(given)):
        raise InvalidRequest(
            f"{given!r} is both a preset and a path on this machine. Write './{given}' for the "
            f"path, or 'preset://{given}' for the preset."
        )
    return replace(source, path=path)


def _anchored(location: Any) -> Any:
    if not isinstance(location, (str, os.PathLike)):
        return location
    return local_path(location) or _unicode(os.fspath(location))


def _unicode(name: str) -> str:
    """A file's name as valid Unicode, with bytes that are not UTF-8 spelt out."""
    return name.encode(errors="backslashreplace").decode().replace("\\udc", "%")
