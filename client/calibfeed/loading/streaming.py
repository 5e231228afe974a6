"""The blocks of a pass from the blocking stub: resumed when a stream breaks, and read ahead."""

import collections
import contextlib
import contextvars
import functools
import os
import threading
import time
import weakref
from collections.abc import Generator
from typing import Any

import grpc

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.wire.blocks import Block
from calibfeed.loading.options import LoaderOptions
from calibfeed.loading.transfer import Transfer
from calibfeed.transport.cancellation import never_free_at_exit

# Blocks, not batches, so that the default bounds memory whatever the length of the rows.
_BLOCKS_AHEAD = 4
# A block is at least one batch, and one of images may be far larger than a message.
_BYTES_AHEAD = 16 * 1024**2
# For a caller this quick, gRPC's window reads far enough ahead, and a thread only contends with it.
_QUICK_SECONDS = 0.02


def stream_blocks(transfer: Transfer, options: LoaderOptions) -> Generator[Block, None, None]:
    """Yields the blocks of a pass. Closing or dropping it ends its call and its thread."""
    process = os.getpid()
    calls = _Calls(transfer)
    # A dynamic layout reads ahead by claiming; a thread would claim for a group that has stalled.
    direct = options.dynamic or options.prefetch == 0
    source = calls if direct else _ReadAhead(calls, options)
    blocks = source.blocks()

    def stop() -> None:
        if os.getpid() == process:
            source.stop()
            with contextlib.suppress(ValueError):  # At exit, a daemon thread may be inside it.
                blocks.close()

    # This also runs at exit. An iterator that is still open then is dropped too late to clean up.
    stop_once = weakref.finalize(calls, stop)
    try:
        for block in blocks:
            yield block
            if os.getpid() != process:
                raise InvalidRequest(
                    "This iterator was started before a fork and cannot go on in the child. "
                    "Start processes with 'spawn', and call iter(loader) in each."
                )
    finally:
        # A forked child must not even free its parent's call, which `stop_once` keeps alive.
        if stop_once.alive and os.getpid() == process:
            stop_once()


class _Calls:
    """Makes Fetch calls until a pass is complete. `stop` may come from any thread."""

    def __init__(self, transfer: Transfer) -> None:
        self._transfer = transfer
        self._stopped = threading.Event()
        self._call: Any = None

    def blocks(self) -> Generator[Block, None, None]:
        transfer = self._transfer
        while not (transfer.done or self._stopped.is_set()):
            try:
                yield from self._fetch()
            except grpc.RpcError as error:
                if self._stopped.is_set():
                    return
                if (seconds := transfer.failed(error)) is None:
                    transfer.feed.restore()
                else:
                    self._stopped.wait(seconds)

    def _fetch(self) -> Generator[Block, None, None]:
        transfer, connection = self._transfer, self._transfer.feed.connection
        with connection.stub() as stub:
            self._call = stub.Fetch(transfer.request(), metadata=connection.metadata)
            never_free_at_exit(self._call)
            if self._stopped.is_set():  # `stop` came too early to see this call.
                self._call.cancel()
            for message in self._call:
                if block := transfer.receive(message):
                    yield block
        transfer.ended()

    def stop(self) -> None:
        self._stopped.set()
        if self._call is not None:
            self._call.cancel()


def _while_quick(source: Generator[Block, None, None]) -> Generator[Block, None, bool]:
    """Yields blocks until the caller is slow over one. Then returns True, with `source` open."""
    with contextlib.ExitStack() as stack:
        for block in stack.enter_context(contextlib.closing(source)):
            handed_at = time.monotonic()
            yield block
            if time.monotonic() - handed_at > _QUICK_SECONDS:
                stack.pop_all()
                return True
    return False


class _ReadAhead:
    """A thread that receives blocks while the caller computes."""

    def __init__(self, calls: _Calls, options: LoaderOptions) -> None:
        self._calls = calls
        self._most_rows = options.prefetch and options.prefetch * options.batch_size
        self._changed = threading.Condition()
        self._ready: collections.deque[Block] = collections.deque()
        self._error: BaseException | None = None
        self._ended = False

    def blocks(self) -> Generator[Block, None, None]:
        source = self._calls.blocks()
        if self._most_rows is None and not (yield from _while_quick(source)):
            return
        # The context says which replica the call went to.
        run = functools.partial(contextvars.copy_context().run, self._run, source)
        threading.Thread(target=run, name="calibfeed-read-ahead", daemon=True).start()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._ready or self._ended)
                if not self._ready:
                    break
                block = self._ready.popleft()
                self._changed.notify()
            yield block
        if self._error is not None:
            raise self._error

    def stop(self) -> None:
        self._calls.stop()
        self._end()

    def _run(self, source: Generator[Block, None, None]) -> None:
        try:
            with contextlib.closing(source) as blocks:
                for block in blocks:
                    with self._changed:
                        self._ready.append(block)
                        self._changed.notify()
                        self._changed.wait_for(lambda: self._ended or self._has_room())
        except BaseException as error:
            self._error = error
        self._end()

    def _has_room(self) -> bool:
        if self._most_rows is None:
            held = sum(t.values.nbytes for block in self._ready for t in block.tensors.values())
            return len(self._ready) < _BLOCKS_AHEAD and held < _BYTES_AHEAD
        return sum(block.rows for block in self._ready) < self._most_rows

    def _end(self) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify_all()
