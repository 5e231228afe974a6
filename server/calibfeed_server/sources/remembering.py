"""Answers from the network that are reused for a time, and beyond it when the network is gone."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

from calibfeed.errors import Unavailable
from calibfeed_server.sources.access import Access
from calibfeed_server.store.digests import json_digest

_guard = threading.Lock()
_locks: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def recall(
    key: list[str],
    access: Access,
    ask: Callable[[bool], Any],
    fallback: Callable[[], str | None] = lambda: None,
) -> tuple[Any, bool]:
    """The answer, and whether it is current. `ask` is told if an older answer could stand in."""
    with _guard:
        lock = _locks.setdefault(json_digest(key), threading.RLock())
    # Ranks that start together wait for the first one's answer, and so agree.
    with lock:
        fresh_for = access.settings.revision_seconds
        remembered = access.memo.get_shared(key, fresh_for)
        if remembered and remembered.age < fresh_for:
            return remembered.value, True
        older = remembered.value if remembered else fallback()
        try:
            answer = ask(older is not None)
        except Unavailable:
            if older is None:
                raise
            return older, False
        return access.memo.put_shared(key, answer, fresh_for), True
