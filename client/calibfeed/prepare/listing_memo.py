"""What was last sent for a source of many files, so that an unchanged one is not listed anew.

A note is a CRC-32 of the rest, then the marshalled listing and the `Files` message, marshalled as
a pair. JSON would take five times as long.
"""

import contextlib
import hashlib
import json
import marshal
import os
import uuid
import zlib
from pathlib import Path

from calibfeed.contract.recipe import Files
from calibfeed.contract.wire.recipes import EncodedFiles, encode_files
from calibfeed.prepare.listing import Listing, State
from calibfeed.v1 import recipe_pb2

FORMAT_VERSION = 1
# A note takes about 250 bytes a file.
_MOST_NOTES = 32
# The last version in which equal values always give equal bytes.
_MARSHAL_VERSION = 2


class ListingMemo:
    """The note on one source. It only saves time, so it ignores failures."""

    def __init__(self, cache_dir: str, label: str, listing: Listing, *, in_place: bool) -> None:
        key = hashlib.sha256(json.dumps([label, in_place]).encode()).hexdigest()
        self._path = Path(cache_dir, "client", f"listings-{FORMAT_VERSION}", key)
        self._listing = listing
        self._state, self._message = b"", b""
        with contextlib.suppress(OSError, EOFError, ValueError, TypeError):
            note = memoryview(self._path.read_bytes())
            if note[:4] == _checksum(note[4:]):
                self._state, self._message = marshal.loads(note[4:])

    def unchanged(self) -> Files | None:
        """The remembered files, if none has been changed, added, removed or moved since."""
        if self._state != self._state_with(self._listing.states):
            return None
        with contextlib.suppress(OSError):
            self._path.touch()
        return EncodedFiles(recipe_pb2.Files.FromString(self._message))

    def untouched(self) -> dict[str, tuple[str, int]]:
        """The digest and size of each file that still has its remembered signature."""
        if not self._state:
            return {}
        then, now = marshal.loads(self._state)[-1], self._listing.states
        return {
            file.name: (file.digest, file.size)
            for file in recipe_pb2.Files.FromString(self._message).files
            if file.name in now and then.get(file.name) == now[file.name]
        }

    def save(self, files: Files, doubtful: list[str]) -> Files:
        """Remembers `files`, and returns them encoded. The `doubtful` ones will be hashed again."""
        message = encode_files(files)
        state = self._state_with(self._listing.states | dict.fromkeys(doubtful, ()))
        body = marshal.dumps((state, message.SerializeToString()), _MARSHAL_VERSION)
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            draft = self._path.with_name(uuid.uuid4().hex)
            draft.write_bytes(_checksum(body) + body)
            draft.replace(self._path)
            for old in sorted(self._path.parent.iterdir(), key=os.path.getmtime)[:-_MOST_NOTES]:
                old.unlink()
        return EncodedFiles(message)

    def _state_with(self, states: dict[str, State]) -> bytes:
        listing = self._listing
        return marshal.dumps((listing.real_root, listing.linked, states), _MARSHAL_VERSION)


def _checksum(data: bytes | memoryview) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")
