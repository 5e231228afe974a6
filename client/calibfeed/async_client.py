"""The client for asyncio."""

from calibfeed.calls import Calls, Collected, Preset
from calibfeed.connection import Connection
from calibfeed.dataset import AsyncDataset
from calibfeed.keywords import checked_keywords
from calibfeed.recipe import Recipe
from calibfeed.tls import FilePath, Tls
from calibfeed.transport.cancellation import in_thread


@checked_keywords
class AsyncClient:
    """`Client` with coroutines.

    Preparing hashes and reads files, so each call runs on a thread. Cancelling its task ends it.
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
        self._calls = Calls(self.connection, AsyncDataset)

    async def prepare(self, recipe: Recipe) -> AsyncDataset:
        return await in_thread(lambda: self._calls.prepare(recipe))

    async def dataset(self, id: str) -> AsyncDataset:
        return await in_thread(lambda: self._calls.dataset(id))

    async def datasets(self) -> list[AsyncDataset]:
        return await in_thread(self._calls.datasets)

    async def remove(self, id: str) -> str:
        return await in_thread(lambda: self._calls.remove(id))

    async def pin(self, id: str, *, pinned: bool = True) -> AsyncDataset:
        return await in_thread(lambda: self._calls.pin(id, pinned))

    async def gc(self, *, max_bytes: int | None = None) -> Collected:
        return await in_thread(lambda: self._calls.gc(max_bytes))

    async def presets(self) -> list[Preset]:
        return await in_thread(self._calls.presets)

    async def close(self) -> None:
        await in_thread(self.connection.close_channels)

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()
