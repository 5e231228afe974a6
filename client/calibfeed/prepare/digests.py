"""The SHA-256 of the caller's files, remembered so that a cache hit need not read them."""

import contextlib
import functools
import hashlib
import json
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

from calibfeed.contract.digests import file_digest, signature_of
from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.media_files import mentioned_names

FORMAT_VERSION = 1
# Some file systems keep times in steps of two seconds. A second write within one step would leave
# the same signature.
SETTLE_SECONDS = 2.0
# A smaller file is hashed in about the time that looking it up takes.
_LEAST_BYTES = 128 * 1024
_SHARED_BYTES = 8 * 1024**2
_SLOWEST_BYTES_A_SECOND = 20e6
_MOST_ENTRIES = 10_000

# Takes a file, its size and the function that hashes it. Calls that, and may do more meanwhile.
Hashing = Callable[[Path, int, Callable[[], str]], str]


class DigestMemo:
    """Remembers digests in one small file a path. It only saves time, so it ignores failures."""

    def __init__(self, cache_dir: str, hashing: Hashing | None = None) -> None:
        self._hashing = hashing
        # Each format has its own folder, so that clients of different versions can share a cache.
        self._folder = Path(cache_dir, "client", f"digests-{FORMAT_VERSION}")
        self._learned: dict[Path, str] = {}
        self.settled: dict[Path, str] = {}  # The signatures that vouch for digests given out.

    def digest(self, path: Path, *, lasting: bool = True) -> tuple[str, int]:
        """The digest and the size. A file that is not `lasting` is not worth remembering."""
        stat = path.stat()
        signature = signature_of(stat)
        settled = time.time() - stat.st_ctime >= SETTLE_SECONDS
        work: Callable[[], str] = functools.partial(_hash_unchanged, path, signature)
        if self._hashing:
            work = functools.partial(self._hashing, path, stat.st_size, work)
        worthwhile = lasting and stat.st_size >= _LEAST_BYTES
        digest = self._remembered(path, stat, settled, work) if worthwhile else work()
        if settled:
            self.settled[path] = signature
        return digest, stat.st_size

    def mentions(self, path: Path) -> list[str]:
        """The `mentioned_names` of a file. They are remembered, as finding them reads all of it."""
        stat = path.stat()
        entry = self._folder / hashlib.sha256(b"media\0" + os.fsencode(path.resolve())).hexdigest()
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            known = json.loads(entry.read_bytes())
            if known["signature"] == signature_of(stat):
                return list(map(str, known["names"]))
        settled = time.time() - stat.st_ctime >= SETTLE_SECONDS
        names = mentioned_names(path)
        if settled and stat.st_size >= _LEAST_BYTES:
            self._learned[entry] = json.dumps({"signature": signature_of(stat), "names": names})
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

    def _remembered(
        self, path: Path, stat: os.stat_result, settled: bool, work: Callable[[], str]
    ) -> str:
        entry = self._folder / hashlib.sha256(os.fsencode(path)).hexdigest()
        signature = signature_of(stat)
        if digest := _recall(entry, signature):
            return digest
        if settled and stat.st_size >= _SHARED_BYTES:
            return _hash_once(work, entry, signature, stat.st_size)
        digest = work()
        if settled:
            self._learned[entry] = _note(signature, digest)
        return digest

    def _prune(self) -> None:
        entries = list(self._folder.iterdir())
        if len(entries) > _MOST_ENTRIES:
            entries.sort(key=lambda entry: entry.stat().st_mtime)
            for entry in entries[: len(entries) // 2]:
                entry.unlink(missing_ok=True)


def _note(signature: str, digest: str) -> str:
    return json.dumps({"signature": signature, "digest": digest})


def _hash_once(work: Callable[[], str], entry: Path, signature: str, size: int) -> str:
    """Hashes a large file under a lock, so that the other ranks of a machine read the note."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, ImportError):
            entry.parent.mkdir(parents=True, exist_ok=True)
            _lock(stack.enter_context(entry.open("a")), 1 + size / _SLOWEST_BYTES_A_SECOND)
        if not (digest := _recall(entry, signature)):
            digest = work()
            with contextlib.suppress(OSError):
                entry.write_text(_note(signature, digest))
        return digest


def _lock(file: IO[str], seconds: float) -> None:
    """Tries to lock the file for so many seconds only, since its holder may be in a debugger."""
    import fcntl

    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        time.sleep(0.01)


def _hash_unchanged(path: Path, signature: str) -> str:
    digest = file_digest(path)
    if signature_of(path.stat()) != signature:
        raise InvalidRequest(f"{path} changed while it was read. Try again once it is complete.")
    return digest


def _recall(entry: Path, signature: str) -> str | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        known = json.loads(entry.read_bytes())
        if known["signature"] == signature and re.fullmatch("[0-9a-f]{64}", known["digest"]):
            return str(known["digest"])
    return None
