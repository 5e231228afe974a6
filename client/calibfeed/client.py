"""The blocking client. It imports little, so that an embedded server starts while gRPC loads."""

from __future__ import annotations

import functools
import importlib
from typing import TYPE_CHECKING

from calibfeed.connection import Connection
from calibfeed.keywords import checked_keywords
from calibfeed.recipe import Recipe
from calibfeed.tls import FilePath, Tls

if TYPE_CHECKING:
    from calibfeed.calls import Calls, Collected, Preset
    from calibfeed.dataset import Dataset


@checked_keywords
class Client:
    """Talks to `server`, else to CALIBFEED_SERVER, else to a private server that it starts.

    `server` is HOST:PORT, several of those joined by commas, or unix:PATH. `tls` is True, the path
    of a CA, or a `Tls`. `timeout` bounds the wait for a server, never a build.
    """

    def __init__(
        self,
        server: str | None = None,
        *,
        auth_token: str | None = None,
        tls: bool | FilePath | Tls | None = None,
        timeout: float | None = None,
    ) -> None:
        self.connection = Connection.to(server, auth_token=auth_token, tls=tls, timeout=timeout)

    @functools.cached_property
    def _calls(self) -> Calls[Dataset]:
        from calibfeed.calls import Calls
        from calibfeed.dataset import Dataset

        return Calls(self.connection, Dataset)

    def prepare(self, recipe: Recipe) -> Dataset:
        """The recipe's table, which is built unless the server has it."""
        if self.connection.embedded and isinstance(recipe, Recipe):
            self.connection.warm_up()
            importlib.import_module("calibfeed.loading.numpy_loader")  # Meanwhile.
        return self._calls.prepare(recipe)

    def dataset(self, id: str) -> Dataset:
        """A table by its id, or by a unique prefix of it."""
        return self._calls.dataset(id)

    def datasets(self) -> list[Dataset]:
        """Every table, the most recently used first."""
        return self._calls.datasets()

    def remove(self, id: str) -> str:
        """Removes a table, and returns its whole id."""
        return self._calls.remove(id)

    def pin(self, id: str, *, pinned: bool = True) -> Dataset:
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
