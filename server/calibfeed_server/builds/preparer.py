"""The way of a Prepare: pin the recipe, look in the cache, ask for files, share one build."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor

from calibfeed.recipe import Recipe
from calibfeed_server import logs, metrics
from calibfeed_server.builds.build import Build, Missing, Ready, Workshop
from calibfeed_server.builds.flights import Flights, Progress
from calibfeed_server.builds.inputs import Inputs
from calibfeed_server.builds.keys import PinnedRecipe, pin_recipe
from calibfeed_server.builds.leases import Leases
from calibfeed_server.builds.pool import Pool
from calibfeed_server.builds.turns import Turns
from calibfeed_server.settings import Settings
from calibfeed_server.sources.access import Access
from calibfeed_server.store.cache import Cache


class Preparer:
    def __init__(self, settings: Settings, cache: Cache, leases: Leases) -> None:
        self._access = Access(settings, cache.memo, cache.uploads)
        self._shop = Workshop(cache, leases, Turns(settings), Pool(settings))
        self._flights: Flights[Ready | Missing] = Flights()
        # Its own threads, so that a Hub that hangs does not hold up the opening of tables.
        self._pinning = ThreadPoolExecutor(256, thread_name_prefix="pin")
        self._pins: dict[bytes, asyncio.Future[PinnedRecipe]] = {}

    async def pin(self, recipe: Recipe, request: bytes) -> PinnedRecipe:
        """Callers with the same `request` share a thread, however long a download takes."""
        if request not in self._pins:
            loop = asyncio.get_running_loop()
            pin = loop.run_in_executor(self._pinning, self._pin, recipe)
            pin.add_done_callback(lambda _: self._forget_pin(request))
            self._pins[request] = pin
        return await asyncio.shield(self._pins[request])

    def _pin(self, recipe: Recipe) -> PinnedRecipe:
        self._shop.cache.lay_out()
        return pin_recipe(recipe, self._access)

    def _forget_pin(self, request: bytes) -> None:
        pin = self._pins.pop(request)
        if not pin.cancelled():
            pin.exception()  # Or asyncio complains about a failure that nobody waited for.

    async def prepare(
        self, pinned: PinnedRecipe, caller: str
    ) -> AsyncGenerator[Progress | Ready | Missing, None]:
        """Progress, if there is a build, and last `Ready` or `Missing`."""
        if entry := await self._shop.cached(pinned):
            yield _counted(Ready(entry, cache_hit=True), caller)
            return
        # Asked here too, since a shared build may have looked before this caller's upload ended.
        inputs = Inputs(pinned.recipe, self._access.uploads)
        if missing := await self._shop.cache.in_thread(inputs.missing):
            await self._shop.pool.warm()
            yield Missing(missing)
            return
        updates = self._flights.follow(
            pinned.key, lambda report: Build(self._shop, pinned, caller, report).run()
        )
        async with contextlib.aclosing(updates):
            async for update in updates:
                yield _counted(update, caller) if isinstance(update, Ready) else update

    async def close(self) -> None:
        await self._flights.close()
        await self._shop.pool.close()
        self._pinning.shutdown(wait=False, cancel_futures=True)


def _counted(ready: Ready, caller: str) -> Ready:
    (metrics.HITS if ready.cache_hit else metrics.MISSES).inc()
    logs.event("prepared", dataset=ready.entry.id, cache_hit=ready.cache_hit, caller=caller)
    return ready
