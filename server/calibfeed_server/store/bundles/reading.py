"""Reads a bundle as its bytes arrive, and trusts none of them.

`tarfile` only parses the headers. Its own readers would load an extended header of any size.
"""

import asyncio
import hashlib
import json
import tarfile
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.names import check_name, check_tags
from calibfeed_server.store import manifest as manifests
from calibfeed_server.store.bundles.checks import check_manifest, damaged
from calibfeed_server.store.bundles.writing import END, FORMAT_VERSION, HEADER_FILE
from calibfeed_server.store.digests import json_digest
from calibfeed_server.store.manifest import MANIFEST_FILE, Damaged, Manifest

_MOST_DOCUMENT_BYTES = 32 * 1024**2
# How files start that were packed for the journey, or that stand for one which was not fetched.
_WRAPPERS = {
    b"\x1f\x8b": "It is compressed with gzip: unpack it first.",
    b"\x28\xb5\x2f\xfd": "It is compressed with zstd: unpack it first.",
    b"\xfd7zXZ": "It is compressed with xz: unpack it first.",
    b"BZh": "It is compressed with bzip2: unpack it first.",
    b"PK\x03\x04": "It is a zip archive: unpack it first.",
    b"version https://git-lfs": "It is a Git LFS pointer: run `git lfs pull`.",
}


@dataclass(frozen=True)
class Contents:
    """What the start of a bundle says of its table."""

    manifest: Manifest
    names: list[str]
    tags: dict[str, str]


class BundleReader:
    """Call `contents`, and then `unpack`. `next_piece` gives more bytes, and None at the end."""

    def __init__(self, next_piece: Callable[[], Awaitable[bytes | None]]) -> None:
        self._next_piece = next_piece
        self._rest = memoryview(b"")
        self._position = 0

    async def contents(self) -> Contents:
        first = b"".join([piece async for piece in self._up_to(tarfile.BLOCKSIZE)])
        if not first.startswith(f"{HEADER_FILE}\0".encode()):
            known = (hint for start, hint in _WRAPPERS.items() if first.startswith(start))
            hint = next(known, "Write one with `calibfeed export TABLE FILE.calibfeed`.")
            raise InvalidRequest(f"It is {'not an exported table' if first else 'empty'}. {hint}")
        first += await self._read(tarfile.BLOCKSIZE - len(first))
        header = _parse_header(await self._document(HEADER_FILE, first))
        data = await self._document(MANIFEST_FILE, await self._read(tarfile.BLOCKSIZE))
        try:
            manifest = await asyncio.to_thread(manifests.parse, data, header["id"])
        except Damaged as error:
            raise damaged(str(error)) from None
        except (KeyError, TypeError, RecursionError):
            raise damaged(f"{MANIFEST_FILE} is not the manifest of a table") from None
        check_manifest(manifest)
        return Contents(manifest, header["names"], header["tags"])

    async def unpack(self, manifest: Manifest, folder: Path) -> None:
        """Writes the table's files into `folder`, and checks them against their digests."""
        for name, listed in manifest["files"].items():
            if _size_of(name, await self._read(tarfile.BLOCKSIZE)) != listed["size"]:
                raise damaged(f"{name} has another size than the manifest says")
            digest = hashlib.sha256()
            with (folder / name).open("wb") as file:
                async for piece in self._exactly(listed["size"]):
                    await asyncio.to_thread(_store, piece, file, digest)
            if digest.hexdigest() != listed["digest"]:
                raise damaged(f"{name} does not match its digest")
            await self._read(-listed["size"] % tarfile.BLOCKSIZE)
        end = await self._read(len(END))
        # The tar command fills its last record with zeros.
        end += b"".join([piece async for piece in self._up_to(tarfile.RECORDSIZE + 1)])
        if any(end) or len(end) > len(END) + tarfile.RECORDSIZE:
            raise damaged("something follows the table's files")

    async def _document(self, name: str, block: bytes) -> bytes:
        if not 0 <= (size := _size_of(name, block)) <= _MOST_DOCUMENT_BYTES:
            raise damaged(f"{name} has {size:,} bytes, and may have {_MOST_DOCUMENT_BYTES:,}")
        return (await self._read(size + -size % tarfile.BLOCKSIZE))[:size]

    async def _read(self, size: int) -> bytes:
        return b"".join([piece async for piece in self._exactly(size)])

    async def _exactly(self, size: int) -> AsyncIterator[memoryview]:
        end = self._position + size
        async for piece in self._up_to(size):
            yield piece
        if self._position < end:
            raise InvalidRequest(
                f"It is cut off after {self._position:,} bytes. Copy it again, or export it again."
            )

    async def _up_to(self, size: int) -> AsyncIterator[memoryview]:
        while size:
            while not self._rest:
                if (data := await self._next_piece()) is None:
                    return
                self._rest = memoryview(data)
            piece, self._rest = self._rest[:size], self._rest[size:]
            size -= len(piece)
            self._position += len(piece)
            yield piece


def _store(piece: memoryview, file: BinaryIO, digest: Any) -> None:
    digest.update(piece)
    file.write(piece)


def _size_of(name: str, block: bytes) -> int:
    """The size in a tar header, which must be that of the regular file `name`."""
    try:
        info = tarfile.TarInfo.frombuf(block, "utf-8", "replace")
    except tarfile.HeaderError:
        raise damaged(f"{name} is not where it should be") from None
    if info.name != name or info.type != tarfile.REGTYPE:
        raise damaged(f"it has {info.name!r:.120} in the place of the plain file {name}")
    return info.size


def _parse_header(data: bytes) -> dict[str, Any]:
    try:
        header: dict[str, Any] = json.loads(data)
        if (version := header["format_version"]) > FORMAT_VERSION:
            raise InvalidRequest(
                f"It has format version {version}, and this server reads up to {FORMAT_VERSION}. "
                "Upgrade the server."
            )
        if header.pop("checksum") != json_digest(header):
            raise damaged(f"{HEADER_FILE} does not match its checksum")
        names = list(map(check_name, header["names"]))
        return {"id": header["id"], "names": names, "tags": check_tags(header["tags"])}
    except (ValueError, KeyError, TypeError, RecursionError):
        raise damaged(f"{HEADER_FILE} cannot be read") from None
