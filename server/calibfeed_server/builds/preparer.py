"""The way of a Prepare: resolve the recipe, look in the cache, ask for files, share one build."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from cachetools import LRUCache

from calibfeed.contract.recipe import Recipe
from calibfeed_server.builds.build import Build, BuildTools, Missing, Ready
from calibfeed_server.builds.fair_queue import FairQueue
from calibfeed_server.builds.identity import ResolvedRecipe, resolve_again, resolve_recipe
from calibfeed_server.builds.inputs import Inputs
from calibfeed_server.builds.launches import Launches
from calibfeed_server.builds.leases import Leases
from calibfeed_server.builds.pool import Pool
from calibfeed_server.builds.single_flight import Progress, SingleFlight
from calibfeed_server.runtime import logs, metrics
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.sources.access import Access
from calibfeed_server.store.digests import json_digest
from calibfeed_server.store.local.cache import Cache
from calibfeed_server.store.local.tables import is_whole_id

# Requests of this size list so many files that their resolved recipes are worth keeping.
_LARGE_REQUEST_BYTES = 16 * 1024
# The kept requests together, or about 250,000 files. Each takes some ten times its size in memory.
_KEPT_REQUEST_BYTES = 24 * 1024**2


class Preparer:
    def __init__(self, settings: Settings, cache: Cache, leases: Leases) -> None:
        self._access = Access(settings, cache.memo, cache.uploads)
        self.tools = BuildTools(cache, leases, FairQueue(settings), Pool(settings))
        self._flights: SingleFlight[Ready | Missing] = SingleFlight()
        # Its own threads, so that a Hub that hangs does not hold up the opening of tables.
        self._threads = ThreadPoolExecutor(256, thread_name_prefix="resolve")
        self._under_way: dict[bytes, asyncio.Future[ResolvedRecipe]] = {}
        self._kept: LRUCache[bytes, tuple[ResolvedRecipe, int]] = LRUCache(
            _KEPT_REQUEST_BYTES, getsizeof=lambda kept: kept[1]
        )
        self.launches = Launches(settings)

    async def resolve(self, recipe: Recipe, request: bytes) -> ResolvedRecipe:
        """Callers with the same `request` share a thread, however long a download takes."""
        if prefixes := [id for id in recipe.exclude if not is_whole_id(id)]:
            whole = [(await self.tools.cache.describe(prefix)).id for prefix in prefixes]
            recipe = replace(recipe, exclude=(*filter(is_whole_id, recipe.exclude), *whole))
        if request not in self._under_way:
            loop = asyncio.get_running_loop()
            earlier, _ = self._kept.get(request, (None, 0))
            resolving = loop.run_in_executor(self._threads, self._resolve, recipe, earlier)
            resolving.add_done_callback(lambda _: self._resolved(request))
            self._under_way[request] = resolving
        return await asyncio.shield(self._under_way[request])

    def _resolve(self, recipe: Recipe, earlier: ResolvedRecipe | None) -> ResolvedRecipe:
        self.tools.cache.lay_out()
        # The same words in `exclude` may stand for other tables by now.
        if earlier is not None and earlier.recipe.exclude == recipe.exclude:
            return resolve_again(earlier, self._access)
        return resolve_recipe(recipe, self._access)

    def _resolved(self, request: bytes) -> None:
        resolving = self._under_way.pop(request)
        # Asking for the exception also keeps asyncio from logging one that nobody waited for.
        failed = resolving.cancelled() or resolving.exception()
        if not failed and len(request) >= _LARGE_REQUEST_BYTES:
            self._kept[request] = resolving.result(), min(len(request), _KEPT_REQUEST_BYTES)

    async def with_offline_copies(self, resolved: ResolvedRecipe) -> ResolvedRecipe:
        """Puts copies in the place of sources that are out of reach, unless the table is cached."""
        if not any(source.repository for source in resolved.all_sources):
            return resolved
        fingerprint = await self.tools.fingerprint(resolved.tokenizer.key)
        if await self.tools.cached(resolved, fingerprint):
            return resolved

        def look() -> ResolvedRecipe:
            sources = (s.data.offline_copy(s, self._access) or s for s in resolved.all_sources)
            return replace(resolved, all_sources=tuple(sources))

        return await asyncio.get_running_loop().run_in_executor(self._threads, look)

    async def prepare(
        self, resolved: ResolvedRecipe, caller: str
    ) -> AsyncGenerator[Progress | Ready | Missing, None]:
        """Progress, if there is a build, and last `Ready` or `Missing`."""
        fingerprint = await self.tools.fingerprint(resolved.tokenizer.key)
        if entry := await self.tools.cached(resolved, fingerprint):
            yield _counted(Ready(entry, cache_hit=True), caller)
            return
        # Asked here too, since a shared build may have looked before this caller's upload ended.
        inputs = Inputs(resolved.recipe, self._access.uploads)
        if missing := await self.tools.cache.in_thread(inputs.missing):
            inputs.check_total_size()
            await self.tools.pool.warm()
            yield Missing(missing)
            return
        # A build's errors name its caller's files, so callers with other names wait at its lease.
        flight = json_digest([resolved.key, resolved.describe(""), resolved.prefers_version_1])
        updates = self._flights.follow(
            flight, lambda report: Build(self.tools, resolved, caller, report).run()
        )
        async with contextlib.aclosing(updates):
            async for update in updates:
                yield _counted(update, caller) if isinstance(update, Ready) else update

    async def close(self) -> None:
        await self._flights.close()
        await self.tools.pool.close()
        await self.launches.close()
        self._threads.shutdown(wait=False, cancel_futures=True)


def _counted(ready: Ready, caller: str) -> Ready:
    (metrics.HITS if ready.cache_hit else metrics.MISSES).inc()
    logs.event("prepared", dataset=ready.entry.id, cache_hit=ready.cache_hit, caller=caller)
    return ready
