"""Advisory locks between the processes that share a cache folder.

The kernel frees a dead holder's lock. Where `flock` fails, as on some network mounts, callers go on
without: publishing is atomic, so the cost is a repeated build, never a wrong table. (The `filelock`
package has no shared lock on an existing file or folder, which eviction needs.)
"""

import contextlib
import fcntl
import functools
import logging
import os
import threading
import weakref
from collections.abc import Hashable, Iterator, MutableMapping
from pathlib import Path

log = logging.getLogger(__name__)

_guard = threading.Lock()
_thread_locks: "MutableMapping[Hashable, threading.RLock]" = weakref.WeakValueDictionary()


def between_threads(key: Hashable) -> "threading.RLock":
    """This process's lock for `key`. It exists for as long as a thread holds or awaits it."""
    with _guard:
        return _thread_locks.setdefault(key, threading.RLock())


@functools.cache
def _warn_once(reason: str | None) -> None:
    log.warning(
        "File locks do not work in the cache folder (%s). Results stay correct, but servers that "
        "share it may repeat each other's builds.",
        reason,
    )


def _flock(descriptor: int, mode: int) -> bool | None:
    """Whether the lock was taken; None if the file system has no locks."""
    try:
        fcntl.flock(descriptor, mode)
    except BlockingIOError:
        return False
    except OSError as error:
        _warn_once(error.strerror)
        return None
    return True


@contextlib.contextmanager
def opened(path: Path | str, flags: int = os.O_RDONLY) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _still_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def shared(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Marks a file or folder as in use. Raises FileNotFoundError if it is gone.

    While someone is removing the path, this waits, or else raises BlockingIOError.
    """
    with opened(path) as descriptor:
        if _flock(descriptor, fcntl.LOCK_SH | (0 if wait else fcntl.LOCK_NB)) is False:
            raise BlockingIOError(path)
        if not _still_at(descriptor, path):
            raise FileNotFoundError(path)
        yield


@contextlib.contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Locks an existing file or folder for a short section. It waits, so use it in a thread."""
    with opened(path) as descriptor:
        _flock(descriptor, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def unused(path: Path, *, without_locks: bool) -> Iterator[bool]:
    """Yield whether nobody uses the path; if so, nobody starts to until the block ends."""
    with opened(path) as descriptor:
        taken = _flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield without_locks if taken is None else taken and _still_at(descriptor, path)


@contextlib.contextmanager
def attempt(path: Path) -> Iterator[bool]:
    """Yield whether this caller now holds the lock file, which is removed on release."""
    with opened(path, os.O_RDWR | os.O_CREAT) as descriptor:
        taken = _flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        held = taken is None or (taken and _still_at(descriptor, path))
        try:
            yield held
        finally:
            if held and _still_at(descriptor, path):  # Else another has taken it over.
                path.unlink(missing_ok=True)
