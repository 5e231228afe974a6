"""The way of a Prepare: resolve the recipe, look in the cache, ask for files, share one build."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from cachetools import LRUCache

from calibfeed.contract.recipe import Files, Recipe
from calibfeed_server.builds.answers import Answer, AnswerMemo, answer_to
from calibfeed_server.builds.build import Build, BuildTools, Missing, Ready
from calibfeed_server.builds.fair_queue import FairQueue
from calibfeed_server.builds.identity import (
    ResolvedRecipe,
    resolve_again,
    resolve_recipe,
    resolve_tokenizer,
)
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

T = TypeVar("T")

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
        self._under_way: dict[Hashable, asyncio.Future[Any]] = {}
        self._kept: LRUCache[bytes, tuple[ResolvedRecipe, int]] = LRUCache(
            _KEPT_REQUEST_BYTES, getsizeof=lambda kept: kept[1]
        )
        self._answers = AnswerMemo(settings, self.tools)
        self.launches = Launches(settings)

    async def recall(self, recipe: Recipe, request: bytes, caller: str) -> Answer | None:
        """The answer that an earlier server gave to a request of many files, if it still holds."""
        if not _has_only_many_files(recipe, request) or request in self._kept:
            return None
        resolve = functools.partial(resolve_tokenizer, recipe, self._access)
        answer = await self._answers.recall(
            request, lambda: asyncio.shield(self._in_shared_thread(("tokenizer", request), resolve))
        )
        if answer:
            _counted(answer.ready, caller)
        return answer

    def answer(self, resolved: ResolvedRecipe, request: bytes, ready: Ready) -> Answer:
        """Makes the answer to a request, and remembers it for `recall`. Call it in a thread."""
        answer = answer_to(resolved, ready)
        if _has_only_many_files(resolved.recipe, request) and not resolved.prefers_version_1:
            self._answers.remember(request, resolved, answer)
        return answer

    async def resolve(self, recipe: Recipe, request: bytes) -> ResolvedRecipe:
        """Fixes the recipe's sources and tokenizer. `request` stands for the recipe."""
        if prefixes := [id for id in recipe.exclude if not is_whole_id(id)]:
            whole = [(await self.tools.cache.describe(prefix)).id for prefix in prefixes]
            recipe = replace(recipe, exclude=(*filter(is_whole_id, recipe.exclude), *whole))
        earlier, _ = self._kept.get(request, (None, 0))
        resolving = self._in_shared_thread(request, lambda: self._resolve(recipe, earlier))
        if len(request) >= _LARGE_REQUEST_BYTES:  # It is kept even if this caller has left by then.
            resolving.add_done_callback(functools.partial(self._keep, request))
        return await asyncio.shield(resolving)

    def _keep(self, request: bytes, resolving: asyncio.Future[ResolvedRecipe]) -> None:
        if not (resolving.cancelled() or resolving.exception()):
            self._kept[request] = resolving.result(), min(len(request), _KEPT_REQUEST_BYTES)

    def _resolve(self, recipe: Recipe, earlier: ResolvedRecipe | None) -> ResolvedRecipe:
        self.tools.cache.lay_out()
        # The same words in `exclude` may stand for other tables by now.
        if earlier is not None and earlier.recipe.exclude == recipe.exclude:
            return resolve_again(earlier, self._access)
        return resolve_recipe(recipe, self._access)

    def _in_shared_thread(self, key: Hashable, work: Callable[[], T]) -> asyncio.Future[T]:
        """The future result of `work`. Callers with the same `key` share it, so they shield it."""

        def ended(future: asyncio.Future[T]) -> None:
            del self._under_way[key]
            if not future.cancelled():
                future.exception()  # This keeps asyncio from logging one that nobody waited for.

        if key not in self._under_way:
            self._under_way[key] = asyncio.get_running_loop().run_in_executor(self._threads, work)
            self._under_way[key].add_done_callback(ended)
        return self._under_way[key]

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


def _has_only_many_files(recipe: Recipe, request: bytes) -> bool:
    """Whether a request lists many of the caller's files, and has no source that can move."""
    own = all(isinstance(source.path, Files) for source in recipe.all_sources)
    return own and len(request) >= _LARGE_REQUEST_BYTES


def _counted(ready: Ready, caller: str) -> Ready:
    (metrics.HITS if ready.cache_hit else metrics.MISSES).inc()
    logs.event("prepared", dataset=ready.entry.id, cache_hit=ready.cache_hit, caller=caller)
    return ready
