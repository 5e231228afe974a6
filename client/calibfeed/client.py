"""The two clients. They import little, so that an embedded server starts while gRPC loads."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from calibfeed.contract.keywords import checked_keywords
from calibfeed.contract.recipe import Recipe
from calibfeed.transport.connection import Connection
from calibfeed.transport.tls import FilePath, Tls

if TYPE_CHECKING:
    from calibfeed.calls import Calls, Collected, Preset, Removed
    from calibfeed.dataset import AsyncDataset, Dataset
    from calibfeed.inspect.diffs import Diff
    from calibfeed.live.writers import AsyncWriter, Writer

T = TypeVar("T")


class _Connected:
    """The arguments that both clients take."""

    def __init__(
        self,
        server: str | None = None,
        *,
        auth_token: str | None = None,
        tls: bool | FilePath | Tls | None = None,
        timeout: float | None = None,
    ) -> None:
        self.connection = Connection.to(server, auth_token=auth_token, tls=tls, timeout=timeout)


@checked_keywords
class Client(_Connected):
    """Talks to `server`, else to CALIBFEED_SERVER, else to a private server that it starts.

    `server` is HOST:PORT, several of those joined by commas, or unix:PATH. `tls` is True, the path
    of a CA, or a `Tls`. `timeout` bounds the wait for a server, never a build.
    """

    @functools.cached_property
    def _calls(self) -> Calls[Dataset]:
        from calibfeed.calls import Calls
        from calibfeed.dataset import Dataset

        return Calls(self.connection, Dataset)

    def prepare(
        self,
        recipe: Recipe,
        *,
        name: str | None = None,
        tags: Mapping[str, str] | None = None,
        move: bool = False,
    ) -> Dataset:
        """The recipe's table, which is built unless the server has it.

        It gets `name` and `tags`, which are no part of its id. A name that another table has is an
        error, unless `move` is set.
        """
        if self.connection.embedded and isinstance(recipe, Recipe):
            self.connection.warm_up()
            importlib.import_module("calibfeed.loading.numpy_loader")  # Meanwhile.
        return self._calls.prepare(recipe, name=name, tags=tags, move=move)

    def dataset(self, id: str) -> Dataset:
        """A table by its name, its id, or a unique prefix of that. It stays if the name moves."""
        return self._calls.dataset(id)

    def datasets(self, *, tags: Mapping[str, str | None] | None = None) -> list[Dataset]:
        """Every table with all of `tags`, the most recently used first. None takes any value."""
        return self._calls.datasets(tags)

    def name(self, table: Dataset | str, name: str, *, move: bool = False) -> Dataset:
        """Gives a table a name, which keeps it from eviction. `move` takes it from another."""
        return self._calls.name(table, name, move)

    def remove_name(self, name: str) -> str:
        """Removes a name, and returns the id of its table, which stays."""
        return self._calls.remove_name(name)

    def tag(self, table: Dataset | str, tags: Mapping[str, str | None]) -> Dataset:
        """Sets tags of a table. None removes one."""
        return self._calls.tag(table, tags)

    def import_table(
        self, path: FilePath, *, names: str | Sequence[str] | None = None, move: bool = False
    ) -> Dataset:
        """Stores a table that was exported as FILE.calibfeed, with its id, names and tags.

        `names` take the place of those in the file. `move` takes names from other tables.
        """
        return self._calls.import_table(path, names, move)

    def writer(self, name: str, *, tokenizer: Any = None, **options: Any) -> Writer:
        """Opens a live table, or joins the one of this name.

        `options` are those of a `Recipe` that shape rows, and must be the same for all writers.
        With only a name, it joins the table whatever its options.
        """
        from calibfeed.live.writers import Writer

        return Writer(self.connection, name, tokenizer, options)

    def diff(self, a: Dataset | str, b: Dataset | str) -> Diff:
        """How two tables differ, and which of `b`'s tokens `a` lacks. It needs no model."""
        return self._calls.diff(a, b)

    def remove(self, id: Dataset | str, *, uploads: bool = False) -> Removed:
        """Removes a table. Returns its whole id, whose `names` are those that went with it.

        With `uploads`, the server also removes the files that were sent as the table's sources.
        """
        return self._calls.remove(id, uploads)

    def pin(self, id: Dataset | str, *, pinned: bool = True) -> Dataset:
        """Keeps a table from eviction, or lets it go."""
        return self._calls.pin(id, pinned)

    def gc(self, *, max_bytes: int | None = None) -> Collected:
        """Shrinks the cache to `max_bytes`, or to the server's limit."""
        return self._calls.gc(max_bytes)

    def presets(self) -> list[Preset]:
        """The names that the server knows as sources."""
        return self._calls.presets()

    def close(self) -> None:
        """Gives up idle connections. Data sets and loaders keep working."""
        self.connection.close_channels()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


@checked_keywords
class AsyncClient(_Connected):
    """`Client` with coroutines.

    Preparing hashes and reads files, so each call runs on a thread. Cancelling its task ends it.
    """

    @functools.cached_property
    def _calls(self) -> Calls[AsyncDataset]:
        from calibfeed.calls import Calls
        from calibfeed.dataset import AsyncDataset

        return Calls(self.connection, AsyncDataset)

    async def prepare(
        self,
        recipe: Recipe,
        *,
        name: str | None = None,
        tags: Mapping[str, str] | None = None,
        move: bool = False,
    ) -> AsyncDataset:
        return await _in_thread(
            lambda: self._calls.prepare(recipe, name=name, tags=tags, move=move)
        )

    async def dataset(self, id: str) -> AsyncDataset:
        return await _in_thread(lambda: self._calls.dataset(id))

    async def datasets(self, *, tags: Mapping[str, str | None] | None = None) -> list[AsyncDataset]:
        return await _in_thread(lambda: self._calls.datasets(tags))

    async def name(
        self, table: AsyncDataset | str, name: str, *, move: bool = False
    ) -> AsyncDataset:
        return await _in_thread(lambda: self._calls.name(table, name, move))

    async def remove_name(self, name: str) -> str:
        return await _in_thread(lambda: self._calls.remove_name(name))

    async def tag(self, table: AsyncDataset | str, tags: Mapping[str, str | None]) -> AsyncDataset:
        return await _in_thread(lambda: self._calls.tag(table, tags))

    async def import_table(
        self, path: FilePath, *, names: str | Sequence[str] | None = None, move: bool = False
    ) -> AsyncDataset:
        return await _in_thread(lambda: self._calls.import_table(path, names, move))

    async def writer(self, name: str, *, tokenizer: Any = None, **options: Any) -> AsyncWriter:
        from calibfeed.live.writers import AsyncWriter

        return await _in_thread(lambda: AsyncWriter(self.connection, name, tokenizer, options))

    async def diff(self, a: AsyncDataset | str, b: AsyncDataset | str) -> Diff:
        return await _in_thread(lambda: self._calls.diff(a, b))

    async def remove(self, id: AsyncDataset | str, *, uploads: bool = False) -> Removed:
        return await _in_thread(lambda: self._calls.remove(id, uploads))

    async def pin(self, id: AsyncDataset | str, *, pinned: bool = True) -> AsyncDataset:
        return await _in_thread(lambda: self._calls.pin(id, pinned))

    async def gc(self, *, max_bytes: int | None = None) -> Collected:
        return await _in_thread(lambda: self._calls.gc(max_bytes))

    async def presets(self) -> list[Preset]:
        return await _in_thread(self._calls.presets)

    async def close(self) -> None:
        await _in_thread(self.connection.close_channels)

    async def __aenter__(self) -> AsyncClient:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()


async def _in_thread(work: Callable[[], T]) -> T:
    from calibfeed.transport.cancellation import in_thread

    return await in_thread(work)
