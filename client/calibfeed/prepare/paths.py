"""Which strings are paths on the caller's machine, and which files they stand for."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from urllib.parse import unquote

from calibfeed.contract import globs
from calibfeed.contract.errors import InvalidRequest, NotFound
from calibfeed.contract.formats import format_of
from calibfeed.contract.media_files import media_beside, media_kind
from calibfeed.contract.options import suggestion
from calibfeed.prepare.listing import BrokenLink, Listing

_ADDRESS = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?", re.ASCII)
# NUL, and the lone surrogates that do not stand for a byte of a file name.
_NOT_IN_A_PATH = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")
# Beside those of the formats, these endings show that a string is the name of a file.
_FILE_ENDING = re.compile(r"(?i)\.(ya?ml|model|gz|zstd?|bz2|xz|zip|xlsx?|pkl|pt)$")


class Beside(str):
    """A string from a recipe file. If it is a relative path, it starts at that file's folder."""

    folder = ""


def could_be_name(given: object) -> bool:
    """Whether this has the form of a preset or a Hub id. Anything else is a path or an address."""
    if not isinstance(given, str):
        return False
    is_file = format_of(given, rare=False) or _FILE_ENDING.search(given)
    return bool(_NAME.fullmatch(given)) and not is_file


def local_path(given: str | os.PathLike[str]) -> Path | None:
    """The absolute path that `given` means, present or not. None for what the server must find."""
    text = os.fspath(given)
    if text.startswith("file://"):
        text = unquote(text.removeprefix("file://"), errors="surrogateescape")
    elif _ADDRESS.match(text):
        return None
    if _NOT_IN_A_PATH.search(text):
        raise InvalidRequest(f"{text!r:.200} holds a character that no path or name can.")
    # Not normalised, since "link/.." is not the folder that holds the link.
    base = given.folder if isinstance(given, Beside) else ""
    path = Path(base, os.path.expanduser(text)).absolute()
    return None if could_be_name(given) and not os.path.lexists(path) else path


def data_files(path: Path) -> Listing:
    """The files of a file, folder or glob."""
    try:
        if os.path.isdir(path):
            (found := Listing(path)).add_folder()
        elif os.path.isfile(path):
            (found := Listing(path.parent)).add_file(path.name)
        elif os.path.exists(path):
            raise InvalidRequest(f"{path} is a pipe or a device. Write the data to a file first.")
        else:
            found = _expand(path)
    except BrokenLink as error:
        # Leaving it out would silently calibrate on a part of the data.
        raise missing(Path(error.args[0]), "file") from None
    if not found:
        raise NotFound(f"The folder {path} holds no files, apart from hidden ones.")
    return found


def add_media(found: Listing, mentions: Callable[[Path], list[str]]) -> None:
    """Adds the images and clips that the files of a file's or a glob's listing name."""
    if data := {name: found.root / name for name in found if not media_kind(name)}:
        for name in media_beside(found.root, data, mentions):
            found.add_file(name)


def names_to_send(found: Listing) -> list[str]:
    """The names in reading order, without the media that a link leads to outside the source."""
    media = {name for name in found.linked if media_kind(name)}
    data = [name for name in found if not media_kind(name)] if media else []
    if not data:
        return list(found)
    # In a Hub download, every file is a link into one folder of blobs.
    blobs = {Path(found.real(name)).parent for name in data}
    homes = [Path(found.real_root), *(folder for folder in blobs if folder.name == "blobs")]
    outside = {name for name in media if not any(map(Path(found.real(name)).is_relative_to, homes))}
    return [name for name in found if name not in outside]


def missing(path: Path, what: str) -> NotFound:
    try:
        siblings = os.listdir(path.parent)
    except OSError:
        siblings = []
    broken = " It is a link to nothing." if os.path.islink(path) else ""
    hint = broken or suggestion(path.name, siblings)
    return NotFound(
        f"There is no {what} {path} on this machine.{hint} Check the path; a path on the server "
        "is written data://NAME."
    )


def _expand(pattern: Path) -> Listing:
    # The folders that exist are taken literally, even if they have brackets in their names.
    root = next(parent for parent in pattern.parents if os.path.isdir(parent))
    rest = str(pattern.relative_to(root))
    if not globs.is_glob(rest):
        raise missing(pattern, "file or folder")
    found = Listing(root)
    for match in globs.expand(root, rest):
        name = "/".join(match.parts[len(root.parts) :])
        if os.path.isfile(match):
            found.add_file(name)
        elif os.path.isdir(match):
            found.add_folder(name and f"{name}/")
    if not found:
        raise NotFound(f"No file on this machine matches {pattern}. Check the pattern.")
    return found
