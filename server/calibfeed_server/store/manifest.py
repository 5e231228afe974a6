"""The JSON file that describes a table and vouches for the files beside it."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from calibfeed.contract.errors import InvalidRequest
from calibfeed_server.runtime import logs, metrics
from calibfeed_server.store.digests import file_digest, json_digest
from calibfeed_server.store.scratch import sync
from calibfeed_server.store.table import TABLE_FILE

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"
TOKENIZER_FILE = "tokenizer.json.zst"  # Unless the tokenizer is written in Python.
# At the top of a cache folder or a store.
MARKER_FILE = "calibfeed.json"
MARKER = json.dumps({"format_version": FORMAT_VERSION}).encode()

_SYNCED_AT_ONCE = 3

Manifest = dict[str, Any]


class Damaged(Exception):
    """A stored file is not what its manifest says."""


def refuse_newer(version: int, what: str, newest: int = FORMAT_VERSION) -> None:
    if version > newest:
        raise InvalidRequest(
            f"{what} has format version {version}, and this calibfeed reads up to "
            f"{newest}. Upgrade calibfeed, or give it a cache of its own."
        )


def check_marker(data: bytes, what: str) -> None:
    try:
        version = int(json.loads(data)["format_version"])
    except (ValueError, KeyError, TypeError):
        raise InvalidRequest(
            f"{what} has a damaged {MARKER_FILE}, so its format is unknown. If this version of "
            "calibfeed wrote it, delete that file."
        ) from None
    refuse_newer(version, what)


def seal(folder: Path, facts: dict[str, Any], digest: str | None = None) -> Manifest:
    """Write the manifest of the files in `folder`. `digest` is the table's, if it is known."""
    paths, known = sorted(folder.iterdir()), {TABLE_FILE: digest}
    with ThreadPoolExecutor(_SYNCED_AT_ONCE) as disk:
        synced = disk.map(sync, paths)  # The disk takes the files while they are described.
        files = {
            path.name: {
                "digest": known.get(path.name) or file_digest(path),
                "size": path.stat().st_size,
            }
            for path in paths
        }
        manifest = {"format_version": FORMAT_VERSION, **facts, "files": files}
        _add(folder, manifest)
        list(synced)
    return manifest


def write(folder: Path, manifest: Manifest) -> None:
    """Add the manifest to its files, and put all of them on disk."""
    for path in folder.iterdir():
        sync(path)
    _add(folder, manifest)


def _add(folder: Path, manifest: Manifest) -> None:
    """Writes the manifest, and puts it and the names of all files on disk."""
    (folder / MANIFEST_FILE).write_text(json.dumps({**manifest, "checksum": json_digest(manifest)}))
    sync(folder / MANIFEST_FILE)
    sync(folder)


def read_json(folder: Path) -> bytearray:
    """The manifest's JSON without its checksum, which is the last field. Nothing is checked."""
    path = folder / MANIFEST_FILE
    text = bytearray(path.stat().st_size)
    with path.open("rb") as file:
        file.readinto(text)
    text[text.rfind(b', "checksum": ') :] = b"}"
    return text


def parse(data: bytes, id: str) -> Manifest:
    try:
        manifest: Manifest = json.loads(data)
        intact = manifest.pop("checksum") == json_digest(manifest)
    except (ValueError, KeyError, AttributeError, TypeError):
        intact = False
    if not intact:
        raise Damaged(f"{MANIFEST_FILE} does not match its checksum")
    refuse_newer(manifest["format_version"], f"The table {id}")
    if manifest["id"] != id or any(Path(name).name != name for name in manifest["files"]):
        raise Damaged(f"{MANIFEST_FILE} describes other files")
    return manifest


def report_damage(id: str, reason: Damaged) -> None:
    metrics.DAMAGED.inc()
    logs.event("table_damaged", level=logging.WARNING, dataset=id, reason=str(reason))


def verify(folder: Path, manifest: Manifest) -> None:
    for name, expected in manifest["files"].items():
        path = folder / name
        if not path.is_file() or file_digest(path) != expected["digest"]:
            raise Damaged(f"{name} does not match its digest")


def table_digest(manifest: Manifest) -> str:
    return str(manifest["files"][TABLE_FILE]["digest"])


def size(manifest: Manifest) -> int:
    return sum(file["size"] for file in manifest["files"].values())
