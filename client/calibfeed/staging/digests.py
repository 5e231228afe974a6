"""The SHA-256 of the caller's files, remembered so that a cache hit need not read them."""

import contextlib
import hashlib
import json
import os
import re
import time
from pathlib import Path

from calibfeed.errors import InvalidRequest
from calibfeed.media_files import mentioned_names

FORMAT_VERSION = 1
# Some file systems keep times in steps of two seconds. A second write within one step would leave
# the same signature.
SETTLE_SECONDS = 2.0
# A smaller file is hashed in about the time that looking it up takes.
_LEAST_BYTES = 128 * 1024
_MOST_ENTRIES = 10_000


class DigestMemo:
    """One small file for each path. The memo only saves time, so its failures are ignored."""

    def __init__(self, cache_dir: str) -> None:
        # Each format has its own folder, so that clients of different versions can share a cache.
        self._folder = Path(cache_dir, "client", f"digests-{FORMAT_VERSION}")
        self._learned: dict[Path, str] = {}

    def digest(self, path: Path, *, lasting: bool = True) -> tuple[str, int]:
        """The digest and the size. A file that is not `lasting` is not worth remembering."""
        stat = path.stat()
        signature = _signature(stat)
        entry = self._folder / hashlib.sha256(os.fsencode(path)).hexdigest()
        worthwhile = lasting and stat.st_size >= _LEAST_BYTES
        if worthwhile and (known := _recall(entry, signature)):
            return known, stat.st_size
        settled = time.time() - stat.st_ctime >= SETTLE_SECONDS
        digest = _hash(path)
        if _signature(path.stat()) != signature:
            raise InvalidRequest(
                f"{path} changed while it was read. Try again once it is complete."
            )
        if worthwhile and settled:
            self._learned[entry] = json.dumps({"signature": signature, "digest": digest})
        return digest, stat.st_size

    def mentions(self, path: Path) -> list[str]:
        """`mentioned_names`, which reads the whole file too."""
        stat = path.stat()
        entry = self._folder / hashlib.sha256(b"media\0" + os.fsencode(path.resolve())).hexdigest()
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            known = json.loads(entry.read_bytes())
            if known["signature"] == _signature(stat):
                return list(map(str, known["names"]))
        settled = time.time() - stat.st_ctime >= SETTLE_SECONDS
        names = mentioned_names(path)
        if settled and stat.st_size >= _LEAST_BYTES:
            self._learned[entry] = json.dumps({"signature": _signature(stat), "names": names})
        return names

    def save(self) -> None:
        if not self._learned:
            return
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            self._prune()
            for entry, text in self._learned.items():
                # A reader that meets half an entry cannot parse it, and hashes the file.
                entry.write_text(text)

    def _prune(self) -> None:
        entries = list(self._folder.iterdir())
        if len(entries) > _MOST_ENTRIES:
            entries.sort(key=lambda entry: entry.stat().st_mtime)
            for entry in entries[: len(entries) // 2]:
                entry.unlink(missing_ok=True)


def _signature(stat: os.stat_result) -> list[int]:
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino]


def _recall(entry: Path, signature: list[int]) -> str | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        known = json.loads(entry.read_bytes())
        if known["signature"] == signature and re.fullmatch("[0-9a-f]{64}", known["digest"]):
            return str(known["digest"])
    return None


def _hash(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()
