"""Which images and clips belong to a source. A client asks this, and so does a server for data://."""

import contextlib
import gzip
import json
import os
import posixpath
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO

_ENDINGS = {
    "image": ("png", "jpg", "jpeg", "jfif", "webp", "gif", "bmp", "tif", "tiff", "avif"),
    "audio": ("wav", "flac", "mp3", "ogg", "opus", "aif", "aiff"),
}
_KINDS = {ending: kind for kind, endings in _ENDINGS.items() for ending in endings}
_MENTION = re.compile(rb"\.(?i:%b)" % "|".join(sorted(_KINDS, key=len, reverse=True)).encode())
_NEVER_IN_A_NAME = re.compile(r'["\x00-\x1f]')
_MAY_PRECEDE_A_NAME = re.compile(r"[,;|'\[ ]")

_LONGEST_NAME = 1024
_MOST_GUESSES = 12
_CHUNK_BYTES = 4 * 1024**2
# Looking through a folder spares reading the source, but the folder may be a whole disk.
_MOST_ENTRIES = 500


def media_kind(name: str) -> str | None:
    """Whether a file's ending is that of an "image" or of "audio"."""
    kind = _KINDS.get(name.rpartition(".")[2].lower())
    return kind if kind and posixpath.splitext(name)[1] else None


def is_metadata(name: str) -> bool:
    return posixpath.basename(name).lower().startswith("metadata.")


def media_beside(
    root: Path, data: Mapping[str, Path], mentions: Callable[[Path], list[str]]
) -> Iterator[str]:
    """The names, relative to `root`, of the media that go with the `data` files in it.

    `mentions` is `mentioned_names`, perhaps remembered. The caller checks where links lead.
    """
    if _has_no_media(root):
        return
    for name, path in data.items():
        folder = posixpath.dirname(name)
        if is_metadata(name):
            yield from _all_media(root, folder)
            continue
        named = _existing(root, folder, mentions(path))
        if _is_parquet(path):  # Its footer shows only each row group's first and last path.
            for shown in set(map(posixpath.dirname, named)):
                yield from _all_media(root, shown, deep=False)
            yield from _media_between(root, named)
        else:
            yield from named


def _media_between(root: Path, named: set[str]) -> Iterator[str]:
    if len(set(map(posixpath.dirname, named))) > 1:
        low, high = min(named), max(named)
        common = posixpath.commonpath([low, high])
        yield from (name for name in _all_media(root, common) if low < name < high)


def mentioned_names(path: Path) -> list[str]:
    """Guesses names of media from a data file's bytes, since the client cannot parse it."""
    names: set[str] = set()
    with _opened(path) as file, contextlib.suppress(EOFError, zlib.error, gzip.BadGzipFile):
        encoding = json.detect_encoding(_magic(path))
        wide = encoding[:6] in ("utf-16", "utf-32")
        data = b""
        while chunk := file.read(_CHUNK_BYTES):
            if wide:
                chunk = chunk.decode(encoding, "ignore").encode()
            data, previous = data[-_LONGEST_NAME:] + chunk, 0
            for match in _MENTION.finditer(data):
                before = data[max(0, match.end() - _LONGEST_NAME) : match.end()]
                # Arrow puts nothing between one string and the next.
                for text in {before, before[previous - match.end() :]}:
                    for guess in ("utf-8",) if text.isascii() else ("utf-8", "cp1252"):
                        names.update(_guesses(text.decode(guess, "replace")))
                previous = match.end()
    return sorted(names)


def _guesses(text: str) -> Iterator[str]:
    """Each name that `text` may end in. One could start after any of its separators."""
    cell = _NEVER_IN_A_NAME.split(text)[-1]
    starts = [0, *(match.end() for match in _MAY_PRECEDE_A_NAME.finditer(cell))]
    for start in {0, *starts[-_MOST_GUESSES:]}:
        yield (name := cell[start:])
        # Parquet puts a length before it, which may be any character.
        if name[:1].encode() == len(name[1:].encode()).to_bytes(2, "little")[:1]:
            yield name[1:]
        if "\\" in name:
            with contextlib.suppress(ValueError):
                yield json.loads(f'"{name}"')


def _opened(path: Path) -> IO[bytes] | gzip.GzipFile:
    if _magic(path).startswith(b"\x1f\x8b"):
        return gzip.open(path)
    file = path.open("rb")
    if _is_parquet(path):
        file.seek(max(0, path.stat().st_size - _CHUNK_BYTES))
    return file


def _magic(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4)


def _is_parquet(path: Path) -> bool:
    return _magic(path) == b"PAR1"


def candidates(path: str, folder: str) -> list[str]:
    """The names that a record's path may mean: from its file's `folder`, or from the source's."""
    names = (
        posixpath.normpath(posixpath.join(base, path.replace("\\", "/"))) for base in (folder, "")
    )
    return [name for name in names if name.split("/")[0] not in ("", "..")]


def _existing(root: Path, folder: str, mentioned: list[str]) -> set[str]:
    names = {name for path in mentioned for name in candidates(path, folder)}
    return {name for name in names if media_kind(name) and os.path.isfile(root / name)}


def _all_media(root: Path, folder: str, *, deep: bool = True) -> Iterator[str]:
    for parent, folders, files in os.walk(root / folder):
        folders[:] = [name for name in folders if deep and not name.startswith((".", "__"))]
        for name in files:
            path = Path(parent, name)
            if media_kind(name) and not name.startswith(".") and path.is_file():
                yield path.relative_to(root).as_posix()


def _has_no_media(root: Path) -> bool:
    """Whether a quick look shows that the folder holds no image or clip. False if in doubt."""
    folders, seen = [os.fspath(root)], 0
    try:
        while folders:
            with os.scandir(folders.pop()) as entries:
                for entry in entries:
                    if (seen := seen + 1) > _MOST_ENTRIES or media_kind(entry.name):
                        return False
                    if entry.is_dir():
                        folders.append(entry.path)
    except OSError:
        return False
    return True
