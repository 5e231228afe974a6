"""Writes a bundle: an uncompressed tar archive of regular files, in a fixed order.

bundle.json     the format version, the table's id, names and tags, and a checksum of these
manifest.json   as in the cache
...             the files that the manifest lists, in its order
"""

import contextlib
import functools
import json
import tarfile
from collections.abc import Iterable, Iterator
from typing import Any

from calibfeed_server.store.catalog import Catalog
from calibfeed_server.store.digests import json_digest
from calibfeed_server.store.local.readers import Opened
from calibfeed_server.store.local.tables import not_found
from calibfeed_server.store.manifest import MANIFEST_FILE

FORMAT_VERSION = 1
HEADER_FILE = "bundle.json"
END = bytes(2 * tarfile.BLOCKSIZE)
PIECE_BYTES = 1024**2


def write_bundle(opened: Opened, catalog: Catalog) -> Iterator[bytes]:
    """Yields the bytes of a table's bundle, a piece at a time."""
    id, listed = opened.manifest["id"], opened.manifest["files"]
    labels = {"names": catalog.named.get(id, []), "tags": catalog.tags.get(id, {})}
    with contextlib.ExitStack() as stack:
        try:  # All are opened first, so that `rm` does not cut the export short.
            files = {
                name: stack.enter_context((opened.folder / name).open("rb")) for name in listed
            }
        except FileNotFoundError:
            raise not_found(id) from None
        yield from _document(HEADER_FILE, {"format_version": FORMAT_VERSION, "id": id, **labels})
        yield from _document(MANIFEST_FILE, opened.manifest)
        for name, file in files.items():
            pieces = iter(functools.partial(file.read, PIECE_BYTES), b"")
            yield from _member(name, listed[name]["size"], pieces)
    yield END


def _document(name: str, fields: dict[str, Any]) -> Iterator[bytes]:
    data = json.dumps({**fields, "checksum": json_digest(fields)}).encode()
    return _member(name, len(data), [data])


def _member(name: str, size: int, pieces: Iterable[bytes]) -> Iterator[bytes]:
    info = tarfile.TarInfo(name)
    info.size = size
    yield info.tobuf(tarfile.GNU_FORMAT)  # This format holds any size in one block.
    yield from pieces
    yield bytes(-size % tarfile.BLOCKSIZE)
