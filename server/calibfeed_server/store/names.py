"""The names of tables, and their tags. Every change is atomic, across processes and replicas.

A name stands for an id. These calls do not ask whether a table has that id, since it may be a live
table's. `naming.py` has the rules for what callers may ask.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from calibfeed.contract.errors import CalibfeedError
from calibfeed.contract.names import check_name
from calibfeed_server.store.catalog import Catalog, CatalogFile, Change

# How long the description of a table waits for its names. The store may be hanging.
_DESCRIBING_SECONDS = 1.0


class Names:
    def __init__(self, file: CatalogFile, in_thread: Callable[..., Awaitable[Any]]) -> None:
        self._file = file
        self._in_thread = in_thread
        self._last = Catalog()
        self._refreshing: asyncio.Task[None] | None = None
        self._patience = 0.0  # Until when callers wait for that task.

    async def read(self) -> Catalog:
        """All names and tags as they are now."""
        catalog: Catalog = await self._in_thread(self._file.read)
        self._last = catalog
        return catalog

    async def read_or_recall(self) -> Catalog:
        """All names and tags, or those last seen if they cannot be read just now.

        It is for calls that must work while the store is down, and that only show names.
        """
        # Callers share a read. One that began before this call may be stale, so another follows.
        for _ in range(2 if self._refreshing and not self._refreshing.done() else 1):
            if self._refreshing is None or self._refreshing.done():
                self._refreshing = asyncio.create_task(self._refresh())
                self._patience = time.monotonic() + _DESCRIBING_SECONDS
            await asyncio.wait(
                [self._refreshing], timeout=max(0, self._patience - time.monotonic())
            )
        return self._last

    async def _refresh(self) -> None:
        with contextlib.suppress(CalibfeedError, OSError):
            await self.read()

    async def update(self, change: Change) -> tuple[Catalog, Catalog]:
        """Makes any change, in a thread. Returns the states before and after it."""
        # All ranks of a job may ask for one change. Those that find it made need not queue.
        before = await self.read()
        if (after := await self._in_thread(change, before)) != before:
            before, after = await self._in_thread(self._file.update, change)
            self._last = after
        return before, after

    async def lookup(self, name: str) -> str | None:
        """The id that a name stands for, or None."""
        check_name(name)
        return (await self.read()).names.get(name)

    async def of(self, id: str) -> list[str]:
        """The names of an id, sorted."""
        return list((await self.read()).named.get(id, ()))

    async def create(self, name: str, id: str) -> str:
        """Gives `id` a name unless that is taken. Returns the id that has the name now."""
        check_name(name)
        _, after = await self.update(lambda now: now.with_names({name: now.names.get(name, id)}))
        return after.names[name]

    async def move(self, name: str, old: str, new: str) -> bool:
        """Moves a name to `new` if it stands for `old`. Returns whether it now stands for `new`."""
        _, after = await self.update(
            lambda now: now.with_names({name: new}) if now.names.get(name) == old else now
        )
        return after.names.get(name) == new

    async def move_all(self, old: str, new: str) -> list[str]:
        """Moves all names and tags of one id to another. Returns the names that `new` has now."""

        def change(now: Catalog) -> Catalog:
            tags = {old: {}, new: now.tags.get(new, {}) | now.tags.get(old, {})}
            return now.with_names(dict.fromkeys(now.named.get(old, ()), new)).with_tags(tags)

        _, after = await self.update(change)
        return list(after.named.get(new, ()))

    async def remove(self, name: str, id: str | None = None) -> str | None:
        """Removes a name; with `id`, only if it stands for that. Returns the id that lost it."""
        before, after = await self.update(
            lambda now: now.with_names({name: None}) if id in (None, now.names.get(name)) else now
        )
        return None if name in after.names else before.names.get(name)

    async def remove_all(self, id: str) -> list[str]:
        """Removes all names and tags of an id. Returns the names."""
        before, _ = await self.update(
            lambda now: now.with_names(dict.fromkeys(now.named.get(id, ()))).with_tags({id: {}})
        )
        return list(before.named.get(id, ()))

    async def forget_tags(self, ids: Iterable[str]) -> None:
        """Drops the tags of evicted tables, which would otherwise pile up."""
        if emptied := {id: dict[str, str]() for id in ids}:
            with contextlib.suppress(CalibfeedError, OSError):
                await self.update(lambda now: now.with_tags(emptied))
