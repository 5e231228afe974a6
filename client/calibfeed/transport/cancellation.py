"""Ends blocking calls when the task that they serve is cancelled, and never holds up an exit."""

import concurrent.futures
import contextlib
import contextvars
import ctypes
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import TypeVar

import grpc

T = TypeVar("T")


class _Scope:
    def __init__(self) -> None:
        self.cancelled = threading.Event()
        self.calls: list[grpc.RpcContext | grpc.Future[object]] = []


_scope: contextvars.ContextVar[_Scope | None] = contextvars.ContextVar("scope", default=None)


async def in_thread(work: Callable[[], T]) -> T:
    """Runs `work` on a new thread, since long builds would use up the loop's small pool."""
    import asyncio

    scope = _Scope()
    result: concurrent.futures.Future[T] = concurrent.futures.Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        _scope.set(scope)
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, name="calibfeed-call", daemon=True).start()
    try:
        return await asyncio.wrap_future(result)
    finally:
        scope.cancelled.set()
        for call in list(scope.calls):
            call.cancel()


def pause(seconds: float) -> None:
    """Sleeps, and raises as soon as the work is cancelled."""
    scope = _scope.get()
    if scope is None:
        time.sleep(seconds)
    elif scope.cancelled.wait(seconds):
        raise concurrent.futures.CancelledError


@contextlib.contextmanager
def cancelling(call: "grpc.RpcContext | grpc.Future[object]") -> Iterator[None]:
    """Ends `call` with the block, or before that if the work is cancelled."""
    scope = _scope.get() or _Scope()
    scope.calls.append(call)
    never_free_at_exit(call)
    try:
        pause(0)
        yield
    except grpc.RpcError:
        pause(0)
        raise
    finally:
        scope.calls.remove(call)
        call.cancel()


def never_free_at_exit(call: object) -> None:
    """Leaks a call if it is still there when Python exits.

    Freeing a call takes its lock. At exit Python ends gRPC's threads wherever they are, and one
    that held this lock would make the program hang. A list of calls would not do, since Python
    frees that too, so the call gets a reference that nobody owns.
    """
    weakref.finalize(call, _leak_if_alive, weakref.ref(call))


def _leak_if_alive(reference: "weakref.ref[object]") -> None:
    if (call := reference()) is not None:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(call))
