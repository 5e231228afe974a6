"""One live table as this server knows it: its puts so far, and how it learns of more."""

import asyncio
import functools
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

from calibfeed.contract.errors import InvalidRequest
from calibfeed_server.store.live.history import History, News, Terms
from calibfeed_server.store.live.log_thread import LogThread
from calibfeed_server.store.live.parts import Body, Put, encode_part
from calibfeed_server.store.live.shelves import Draft
from calibfeed_server.store.live.wakeups import Wakeups

log = logging.getLogger(__name__)

# Puts are added one at a time, and each is written and placed in a single trip to a thread. Beyond
# so many under way, those that get a file of their own are written side by side while they wait.
_MOST_WRITTEN_IN_TURN = 2


class LiveTable:
    """A copy of a table's history, which only grows. Use it only on the event loop.

    Other servers may be ahead of it. That is never wrong, since a part can only be added at the
    number that is really next.
    """

    def __init__(
        self,
        history: History,
        terms: Terms,
        wakeups: Wakeups,
        in_thread: Callable[..., Awaitable[Any]],
    ) -> None:
        self.id = history.id
        self.history = history
        self.terms = terms
        self.puts: list[Put] = []
        self.numbers: dict[str, int] = {}  # Of the puts, by key.
        # Before each put, and at the end: how many rows and records the table had.
        self.rows_before = [0]
        self.records_before = [0]
        self.digests: set[str] = set()
        self.media_model: dict[str, Any] = {}  # That of the first put with rows.
        self.size = 0
        self.examined_rows = self.examined_size = 0  # The totals of the puts that workers made.
        self.written_at: float = terms["created"]
        self.ended = False
        self.sealed_as: str | None = None  # After the end, once the parts are joined.
        self.refreshed_at = -float("inf")
        self.line = asyncio.Lock()  # Where this server's puts wait for the lease of replicas.
        self._wakeups = wakeups
        self._in_thread = in_thread
        self._log_thread = LogThread(history.close_log_file)
        self._turn = asyncio.Lock()
        self._adding = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._stale = False
        self._waiting: dict[asyncio.Future[bool], int] = {}  # With the rows that each reader needs.

    @property
    def num_rows(self) -> int:
        return self.rows_before[-1]

    @property
    def _num_parts(self) -> int:
        """How many parts are known: one for each put, and the mark of the end."""
        return len(self.puts) + self.ended

    async def refresh(self) -> None:
        """Learns all that was put before this call. Raises NotFound if the table was removed."""
        asked_at = time.monotonic()
        async with self._turn:
            if self.refreshed_at < asked_at:  # Otherwise another caller's look answers for it.
                await self._catch_up()

    async def _catch_up(self) -> None:
        started, self._stale = time.monotonic(), False
        try:
            news: News = await self._in_thread(self.history.since, self._num_parts)
        except BaseException:
            self.wake()  # The other readers must meet this too.
            raise
        self.refreshed_at, self.sealed_as = started, news.sealed_as
        for put in news.puts:
            self._note(put)
        if news.sealed_as and not self.ended:
            self._note(Put(None, time.time()))
        self._notify()

    async def add(
        self,
        put: Put,
        body: Body,
        check: Callable[[], None],
        added: Callable[[int, memoryview], None] = lambda number, body: None,
    ) -> bool:
        """Makes a put the next one, or ends the table. False if that had been done before.

        `check` may refuse it, and sees the table as it is just before the put. `added` is
        given the put's number and its joined body before any reader hears of it.
        """
        answer: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        data = encode_part(put, *body)

        def stored(number: int) -> None:
            added(number, memoryview(data)[: put.size])
            # Before the next put gets its turn, since its thread would hold up this answer.
            _end_wait(answer, True)

        adding = self._add(put, data, check, stored)
        # A task of its own, so that readers hear of a put whose caller has left.
        self._tasks.add(task := asyncio.create_task(self._tell_all(adding, answer)))
        task.add_done_callback(self._tasks.discard)
        return await answer

    async def _tell_all(self, adding: Awaitable[bool], answer: "asyncio.Future[bool]") -> None:
        """Tells the writer how its put went, and then the readers here and on other servers."""
        known = self._num_parts
        try:
            _end_wait(answer, await adding)
        except Exception as error:
            if answer.done():
                log.warning("A put that nobody waits for has met an error: %s", error)
            else:
                answer.set_exception(error)
        finally:
            answer.cancel()  # It is still open only if this task was cancelled.
        if self._num_parts > known:
            self._notify()
            await self._wakeups.announce(self.id)

    async def _add(
        self, put: Put, data: bytes, check: Callable[[], None], added: Callable[[int], None]
    ) -> bool:
        def is_done() -> bool:
            return self.ended if put.key is None else put.key in self.numbers

        if is_done():
            return False
        self.refuse_if_ended()
        draft = self.history.draft(data)
        self._adding += 1
        try:
            if self._adding > _MOST_WRITTEN_IN_TURN and not self.history.would_log(draft):
                await self._in_thread(draft.prepare)
            async with self._turn:
                while not is_done():
                    self.refuse_if_ended()
                    check()
                    if await self._store(number := len(self.puts), draft):
                        self._note(put)
                        added(number)
                        return True
                    await self._catch_up()
                    if self.puts[number : number + 1] == [put]:
                        return True  # Another server has copied it from our log into a part.
                return False
        finally:
            self._adding -= 1
            draft.discard()

    def _store(self, number: int, draft: Draft) -> Awaitable[bool]:
        """Has a thread try to make the draft this part."""
        if self.history.would_log(draft):
            return self._log_thread.run(functools.partial(self.history.add, number, draft))
        return self._in_thread(self.history.add, number, draft)

    def refuse_if_ended(self) -> None:
        if self.ended:
            raise InvalidRequest(
                f"The live table {self.terms['name']!r} is sealed, so this put was refused and the "
                "table is as it was. Put the records into a table of another name."
            )

    def _note(self, put: Put) -> None:
        if put.key is None:
            self.ended = True
        else:
            if not self.num_rows:
                self.media_model = put.model
            self.numbers[put.key] = len(self.puts)
            self.puts.append(put)
            self.rows_before.append(self.num_rows + put.report["rows"])
            self.records_before.append(self.records_before[-1] + put.report["rows_read"])
            self.digests.update(put.digests)
            self.size += put.joined_size
            if not put.bare_type:
                self.examined_rows += put.report["rows"]
                self.examined_size += put.size
            self.written_at = max(self.written_at, put.time)

    def wake(self) -> None:
        """Has the waiting readers look at the shelf, where another server may have written."""
        self._stale = True
        self._notify()

    def _notify(self) -> None:
        for woken, rows in self._waiting.items():
            if self._stale or self.reaches(rows):
                _end_wait(woken, True)

    def reaches(self, rows: int) -> bool:
        """Whether the table has so many rows, or all that it will ever have."""
        return self.ended or self.num_rows >= rows

    async def wait(self, rows: int, seconds: float) -> None:
        """Waits until the table reaches `rows`. After `seconds` or a `wake`, looks at the shelf."""
        if not self._stale:
            loop = asyncio.get_running_loop()
            woken: asyncio.Future[bool] = loop.create_future()
            self._waiting[woken] = rows
            timer = loop.call_later(seconds, _end_wait, woken, False)
            try:
                in_time = await woken
            finally:
                timer.cancel()
                del self._waiting[woken]
            if in_time and not self._stale:  # After a `wake`, one reader looks for all.
                return
        await self.refresh()


def _end_wait(waiting: "asyncio.Future[bool]", result: bool) -> None:
    if not waiting.done():
        waiting.set_result(result)
