"""Copies of a worker process, which have its tokenizers loaded from their first moment.

A fork takes milliseconds, where a new process takes seconds to import and to load. A copy has none
of its parent's threads. fastokens then works on the calling thread, and the other libraries are
told to. obstore would wait for its threads for ever, so a copy never reads from S3.
"""

import gc
import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Protocol, TypeVar

from calibfeed_server.runtime.thread_pools import POOLS

log = logging.getLogger(__name__)


class _Closable(Protocol):
    def close(self) -> None: ...


C = TypeVar("C", bound=_Closable)

_private: "weakref.WeakSet[_Closable]" = weakref.WeakSet()


def private(file: C) -> C:
    """Has every copy close this file or socket, so that its other end sees this process's end."""
    _private.add(file)
    return file


def fork(work: Callable[[], object]) -> int:
    """Runs `work` in a copy of this process, which then ends. Returns the copy's process id."""
    if pid := os.fork():
        return pid
    try:
        gc.freeze()  # The parent's garbage is the parent's to close, and its pages stay shared.
        for file in list(_private):
            file.close()
        POOLS.after_fork()
        if web := sys.modules.get("calibfeed_server.sources.kinds.web"):
            web._client.cache_clear()  # Its connections are the parent's.
        work()
    except (EOFError, ConnectionError):
        pass  # The process that it worked for has ended.
    except BaseException:
        log.exception("A copy of a worker failed")
    finally:
        os._exit(0)


def reap(pid: int) -> None:
    """Collects a copy's exit status once it has ended, without waiting for that here."""
    threading.Thread(target=os.waitpid, args=(pid, 0), daemon=True).start()
