"""The JSON file that describes a table and vouches for the files beside it."""

import json
from pathlib import Path
from typing import Any

from calibfeed.errors import InvalidRequest
from calibfeed_server.store.digests import file_digest, json_digest
from calibfeed_server.store.scratch import sync
from calibfeed_server.store.table import TABLE_FILE

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"

Manifest = dict[str, Any]


class Damaged(Exception):
    """A stored file is not what its manifest says."""


def refuse_newer(version: int, what: str) -> None:
    if version > FORMAT_VERSION:
        raise InvalidRequest(
            f"{what} has format version {version}, and this calibfeed reads up to "
            f"{FORMAT_VERSION}. Upgrade calibfeed, or use another cache folder."
        )


def seal(folder: Path, facts: dict[str, Any]) -> Manifest:
    """Write the manifest of the files in `folder`, and put all of them on disk."""
    files = {
        path.name: {"digest": file_digest(path), "size": path.stat().st_size}
        for path in sorted(folder.iterdir())
    }
    manifest = {"format_version": FORMAT_VERSION, **facts, "files": files}
    text = json.dumps({**manifest, "checksum": json_digest(manifest)})
    (folder / MANIFEST_FILE).write_text(text)
    for path in (*folder.iterdir(), folder):
        sync(path)
    return parse(text.encode())


def parse(data: bytes) -> Manifest:
    try:
        manifest: Manifest = json.loads(data)
        intact = manifest.pop("checksum") == json_digest(manifest)
    except (ValueError, KeyError, AttributeError, TypeError):
        intact = False
    if not intact:
        raise Damaged(f"{MANIFEST_FILE} does not match its checksum")
    refuse_newer(manifest["format_version"], f"The table {manifest.get('id')}")
    return manifest


def verify(folder: Path, manifest: Manifest) -> None:
    for name, expected in manifest["files"].items():
        path = folder / name
        if not path.is_file() or file_digest(path) != expected["digest"]:
            raise Damaged(f"{name} does not match its digest")


def table_digest(manifest: Manifest) -> str:
    return str(manifest["files"][TABLE_FILE]["digest"])


def size(manifest: Manifest) -> int:
    return sum(file["size"] for file in manifest["files"].values())
