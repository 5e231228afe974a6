"""Tables in object storage. Calls block.

    calibfeed.json            the store's format version
    names.json                the names and tags of the tables
    tables/ID/DIGEST          the table's files, each under its own digest
    tables/ID/manifest.json   written last and removed first: with it, the table exists
    tables/ID/used, pinned    empty; `used` is written again to mark a use
    tables/ID/permanent       empty; with it is `pinned`, which an earlier calibfeed knows
    tables/ID/removed         left by `rm`, so that replicas drop their copies
    uploads/DIGEST, memo/

Two replicas that publish one id at once cannot mix their files, since a manifest names digests.
"""

import contextlib
import hashlib
import re
import time
from collections import defaultdict
from collections.abc import Callable, Container
from dataclasses import dataclass
from pathlib import Path

from calibfeed.contract.errors import InvalidRequest, NotFound
from calibfeed_server.store import manifest as manifests
from calibfeed_server.store import origins
from calibfeed_server.store.local import memo
from calibfeed_server.store.local.eviction import Collected
from calibfeed_server.store.local.tables import Entry, not_found
from calibfeed_server.store.manifest import MANIFEST_FILE, Damaged, Manifest
from calibfeed_server.store.outages import Outage
from calibfeed_server.store.replicated.bucket import Bucket, NoBucket, Stored

# Files without a manifest may be on their way; after so long, their writer is dead.
_LEFTOVER_SECONDS = 7200.0
_REMOVED_SECONDS = 7 * 86400.0

Named = Callable[[], Container[str]]  # Reads which ids have a name.


@dataclass(frozen=True)
class Listed:
    """The objects of one table, by name."""

    id: str
    objects: dict[str, Stored]

    @property
    def exists(self) -> bool:
        return MANIFEST_FILE in self.objects

    @property
    def pinned(self) -> bool:
        return "pinned" in self.objects or self.permanent

    @property
    def permanent(self) -> bool:
        return "permanent" in self.objects

    @property
    def removed_at(self) -> float | None:
        removed = None if self.exists else self.objects.get("removed")
        return removed.modified if removed else None

    @property
    def last_used(self) -> float:
        return max(stored.modified for stored in self.objects.values())

    @property
    def size(self) -> int:
        return sum(stored.size for stored in self.objects.values())


class ObjectStore:
    def __init__(self, url: str) -> None:
        self.outage = Outage()
        self._bucket = Bucket(url, self.outage.record)
        self._checked = False

    @property
    def bucket(self) -> Bucket:
        """The bucket, if it is up. Its format is checked at first use, not at a server's start."""
        self.outage.check(self._check_format)
        if not self._checked:
            self._check_format()
        return self._bucket

    def _check_format(self) -> None:
        try:
            marker = self._bucket.read(manifests.MARKER_FILE)
        except NoBucket:
            marker = None  # Some servers make the bucket at the first write.
        if marker is None:
            self._bucket.write(manifests.MARKER_FILE, manifests.MARKER)
        else:
            manifests.check_marker(marker, f"The store {self._bucket.url}")
        self._checked = True

    def listing(self, id: str = "") -> dict[str, Listed]:
        tables: defaultdict[str, dict[str, Stored]] = defaultdict(dict)
        for stored in self.bucket.list(f"tables/{id}".rstrip("/")):
            if match := re.fullmatch(r"tables/([0-9a-f]{32})/([^/]+)", stored.key):
                tables[match[1]][match[2]] = stored
        return {id: Listed(id, objects) for id, objects in tables.items()}

    def has(self, id: str) -> bool:
        return bool(self.bucket.head(f"tables/{id}/{MANIFEST_FILE}"))

    def entry(self, listed: Listed) -> Entry | None:
        """Describes a listed table. Returns None if it is gone, damaged or of a newer format."""
        try:
            manifest = self._manifest(listed.id)
            return Entry(manifest, listed.last_used, listed.pinned, listed.permanent)
        except (NotFound, Damaged, InvalidRequest):
            return None

    def _manifest(self, id: str) -> Manifest:
        data = self.bucket.read(f"tables/{id}/{MANIFEST_FILE}")
        if data is None:
            raise not_found(id)
        return manifests.parse(data, id)

    def put(self, sealed: Path, manifest: Manifest) -> None:
        prefix = f"tables/{manifest['id']}"
        for name, file in manifest["files"].items():
            self.bucket.write(f"{prefix}/{file['digest']}", sealed / name)
        if origins.kind_of(manifest):
            self._add_permanent_manifest(sealed / MANIFEST_FILE, manifest)
        else:
            self.bucket.write(f"{prefix}/{MANIFEST_FILE}", sealed / MANIFEST_FILE)
        self.bucket.delete([f"{prefix}/removed"])

    def _add_permanent_manifest(self, path: Path, manifest: Manifest) -> None:
        """Makes a table exist as a permanent one, but never in the place of other rows."""
        id = manifest["id"]
        key = f"tables/{id}/{MANIFEST_FILE}"
        while True:
            data, etag = self.bucket.read_with_etag(key)
            earlier = None
            with contextlib.suppress(Damaged):
                earlier = manifests.parse(data or b"", id)
                origins.refuse_other_rows(earlier, manifest)
            self.make_permanent(id)
            if earlier and earlier["files"] == manifest["files"] and self.has(id):
                return
            if self.bucket.write_if(key, path.read_bytes(), etag):
                return

    def make_permanent(self, id: str) -> None:
        self.mark(id, "pinned")
        self.mark(id, "permanent")

    def get(self, id: str, folder: Path) -> bool:
        """Copies a table into a new folder, checked and synced. Returns whether it is permanent.

        A damaged one is withdrawn, so that it is built again, unless it is permanent.
        """
        folder.mkdir()
        try:
            manifest = self._manifest(id)
            for name, file in manifest["files"].items():
                self._download(f"tables/{id}/{file['digest']}", folder / name, file["digest"])
        except Damaged as error:
            if not self._is_permanent(id):
                self.bucket.delete([f"tables/{id}/{MANIFEST_FILE}"])
            manifests.report_damage(id, error)
            raise not_found(id) from None
        manifests.write(folder, manifest)
        return self._is_permanent(id)

    def _is_permanent(self, id: str) -> bool:
        return bool(self.bucket.head(f"tables/{id}/permanent"))

    def _download(self, key: str, path: Path, expected: str) -> None:
        digest = hashlib.sha256()
        try:
            with path.open("wb") as file:
                for piece in self.bucket.pieces(key):
                    digest.update(piece)
                    file.write(piece)
        except NotFound:
            raise Damaged(f"the store lacks {path.name}") from None
        if digest.hexdigest() != expected:
            raise Damaged(f"the store's {path.name} does not match its digest")

    def mark(self, id: str, name: str, present: bool = True) -> None:
        if present:
            self.bucket.write(f"tables/{id}/{name}", b"")
        else:
            self.bucket.delete([f"tables/{id}/{name}"])

    def remove(self, listed: Listed) -> None:
        names = sorted(listed.objects, key=lambda name: name != MANIFEST_FILE)
        self.bucket.delete([listed.objects[name].key for name in names])

    def shrink(self, limit: int, spare_seconds: float, named: Named) -> Collected:
        """Removes leftovers, then what was used longest ago, if that is over `spare_seconds`."""
        now = time.time()
        candidates: list[tuple[float, Listed | Stored]] = []
        result = Collected()
        # First, so that an upload goes before a table of the same second.
        for upload in self.bucket.list("uploads"):
            result.used_bytes += upload.size
            candidates.append((upload.modified, upload))
        named_now = named()
        for listed in self.listing().values():
            if listed.permanent and "pinned" not in listed.objects:
                self.mark(listed.id, "pinned")  # An earlier calibfeed has unpinned it.
            lasts = _REMOVED_SECONDS if listed.removed_at else _LEFTOVER_SECONDS
            if not (listed.exists or listed.permanent) and now - listed.last_used > lasts:
                self.remove(listed)
                continue
            result.used_bytes += listed.size
            if listed.exists and not listed.pinned and listed.id not in named_now:
                candidates.append((listed.last_used, listed))
        for last_used, item in sorted(candidates, key=lambda candidate: candidate[0]):
            if result.used_bytes > limit and now - last_used >= spare_seconds:
                self._evict(item, result, named)
        return result

    def _evict(self, item: Listed | Stored, result: Collected, named: Named) -> None:
        if isinstance(item, Stored):
            self.bucket.delete([item.key])
            result.count("stored_upload", item.key.removeprefix("uploads/"), item.size)
        elif self._withdraw(item.id, named):
            self.remove(item)
            result.count("stored_table", item.id, item.size)

    def _withdraw(self, id: str, named: Named) -> bool:
        """Removes the manifest, unless the table has been pinned or named since it was listed.

        A pin or a name is written before a look for the manifest, so one of the two sees the other.
        """
        key = f"tables/{id}/{MANIFEST_FILE}"
        manifest = self.bucket.read(key)
        self.bucket.delete([key])
        if manifest and (self.bucket.head(f"tables/{id}/pinned") or id in named()):
            self.bucket.write(key, manifest)
            return False
        return True

    def expire_uploads(self, has_expired: Callable[[float], bool]) -> None:
        uploads = self.bucket.list("uploads")
        self.bucket.delete([upload.key for upload in uploads if has_expired(upload.modified)])

    def trim_notes(self) -> None:
        notes = sorted(self.bucket.list("memo"), key=lambda note: -note.modified)
        self.bucket.delete([note.key for note in notes[memo.MOST_NOTES :]])
