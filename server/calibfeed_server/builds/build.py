"""One build, from its lease to the published table."""

import asyncio
import contextlib
import functools
import logging
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from calibfeed.contract.errors import CalibfeedError, InvalidRequest, NotEnoughData, Unavailable
from calibfeed_server.builds import exclusions, version_1
from calibfeed_server.builds.fair_queue import FairQueue, NoRoom
from calibfeed_server.builds.identity import ResolvedRecipe
from calibfeed_server.builds.inputs import Inputs
from calibfeed_server.builds.leases import Leases
from calibfeed_server.builds.pace import check_room, least_bytes
from calibfeed_server.builds.pool import Pool, WorkerDied
from calibfeed_server.builds.single_flight import Progress, Report
from calibfeed_server.builds.tasks import Destination, Task
from calibfeed_server.builds.worker_handle import Job
from calibfeed_server.runtime import failures, logs, metrics
from calibfeed_server.runtime.libraries import library_version
from calibfeed_server.store.local.cache import Cache
from calibfeed_server.store.local.checkpoints import Checkpoints
from calibfeed_server.store.local.tables import Entry
from calibfeed_server.store.scratch import closed_in_thread

_LIBRARIES = ("calibfeed", "transformers", "tokenizers", "fastokens", "pyarrow", "datasets")


def library_versions() -> dict[str, str | None]:
    """The versions that a manifest records."""
    return {name: library_version(name) for name in _LIBRARIES}


@dataclass(frozen=True)
class Ready:
    entry: Entry
    cache_hit: bool


@dataclass(frozen=True)
class Missing:
    digests: list[str]


@dataclass(frozen=True)
class BuildTools:
    """What all builds of a server share."""

    cache: Cache
    leases: Leases
    queue: FairQueue
    pool: Pool

    async def fingerprint(self, key: str) -> str | None:
        """The fingerprint of the tokenizer with this key, if it has been loaded before."""
        memo = self.cache.memo
        remembered = memo.get(key) or await self.cache.in_thread(memo.get_shared, key)
        return remembered.value if remembered else None

    async def remember(self, resolved: ResolvedRecipe, fingerprint: str) -> None:
        put = functools.partial(self.cache.memo.put_shared, fresh_for=0)
        await self.cache.in_thread(put, resolved.tokenizer.key, fingerprint)

    async def run(self, task: Job, caller: str, *, reads_s3: bool = False) -> dict[str, Any]:
        """Runs a short task in a worker, in its turn among the builds. It may be run twice."""
        run = functools.partial(self.pool.run, task, lambda progress: None, reads_s3=reads_s3)
        async with self.queue.take(caller, lambda: None):
            with contextlib.suppress(WorkerDied):
                return await run()
            return await run()

    async def cached(self, resolved: ResolvedRecipe, fingerprint: str | None) -> Entry | None:
        """The table that answers this request, if it can be found with what is known."""
        if not fingerprint:  # The memo of version 1 is no help: it holds unchecked tokenizers.
            return None
        if resolved.prefers_version_1:
            # While the object store is down, a replica still serves the newer table that it has.
            with contextlib.suppress(Unavailable):
                if entry := await self.cache.find(version_1.dataset_id(resolved, fingerprint)):
                    return entry
        return await self.cache.find(resolved.dataset_id(fingerprint))


class Build:
    def __init__(
        self, tools: BuildTools, resolved: ResolvedRecipe, caller: str, report: Report
    ) -> None:
        self._tools, self._cache = tools, tools.cache
        self._resolved = resolved
        self._caller = caller
        self._report = report
        self._inputs = Inputs(resolved.recipe, tools.cache.uploads)

    async def run(self) -> Ready | Missing:
        uploads, downloads = self._cache.uploads, self._resolved.downloads
        try:
            async with closed_in_thread(self._cache.scratch.folder()) as folder:
                hold = functools.partial(
                    self._cache.in_thread, self._inputs.hold, folder, downloads
                )
                if missing := await self._cache.with_room(hold):
                    return Missing(missing)
                ready = await self._cache.with_room(lambda: self._once(folder))
        except Exception as error:
            # The uploads stay like any others, so that a corrected call need not send them again.
            await asyncio.to_thread(uploads.used, self._inputs.digests)
            raise self._failed(error) from None
        await asyncio.to_thread(uploads.used, self._inputs.digests)
        await self._cache.make_room(keep=ready.entry.id)
        return ready

    async def _once(self, folder: Path) -> Ready:
        """The first lease spares other servers loading the tokenizer; the second, the build."""
        async with self._lease(self._resolved.key):
            known = await self._tools.fingerprint(self._resolved.tokenizer.key)
            if entry := await self._tools.cached(self._resolved, known):
                return Ready(entry, cache_hit=True)
            await asyncio.to_thread(self._inputs.check_before)
            fingerprint = known or (await self._in_worker(None))["fingerprint"]
            id = self._resolved.dataset_id(fingerprint)
            async with self._lease(id):
                found = await self._tools.cached(self._resolved, fingerprint)
                entry = found or await self._build(id, fingerprint, folder / "table")
            if not known:
                await self._tools.remember(self._resolved, fingerprint)
            return Ready(entry, cache_hit=found is not None)

    async def _build(self, id: str, fingerprint: str, output: Path) -> Entry:
        started = time.monotonic()
        logs.event("build_started", dataset=id, caller=self._caller)
        recipe, checkpoints = self._resolved.recipe, Checkpoints(self._cache.root)
        await self._cache.free_disk(least_bytes(recipe))
        check_room(recipe, self._tools.pool.settings)
        await asyncio.to_thread(shutil.rmtree, output, ignore_errors=True)  # Of an earlier attempt.
        await asyncio.to_thread(output.mkdir)
        destination = Destination(output, checkpoints.folder(id))
        async with exclusions.excluded_tables(self._cache, recipe.exclude) as tables:
            try:
                result = await self._in_worker(destination, [table.folder for table in tables])
            except (InvalidRequest, NotEnoughData):
                # The same call would fail again, or a file has changed under the build.
                await asyncio.to_thread(checkpoints.remove, id)
                raise
        if result["fingerprint"] != fingerprint:
            await self._tools.remember(self._resolved, result["fingerprint"])
            await asyncio.to_thread(checkpoints.remove, id)
            raise CalibfeedError("The tokenizer loaded differently than before. Try again.")
        digest = result["built"].pop("digest")
        facts = {
            "id": id,
            "created": time.time(),
            "recipe": self._resolved.describe(fingerprint),
            "identity": self._resolved.identity(fingerprint),
            "versions": library_versions(),
            **exclusions.facts_of(tables),
            **result["built"],
        }
        if notes := self._resolved.notes_on_files:
            facts["notes"] = notes
        entry = await self._cache.publish(output, facts, digest)
        await asyncio.to_thread(checkpoints.remove, id)
        seconds = time.monotonic() - started
        metrics.BUILDS.labels("ok").inc()
        metrics.BUILD_SECONDS.observe(seconds)
        logs.event("build_finished", dataset=id, rows=facts["num_rows"], seconds=round(seconds, 3))
        return entry

    async def _in_worker(
        self, output: Destination | None, excluded: Sequence[Path] = (), *, large: bool = False
    ) -> dict[str, Any]:
        queue = self._tools.queue
        with contextlib.suppress(NoRoom):
            async with queue.take(self._caller, self._queued, large=large) as ticket:
                self._report(Progress("building" if output else "loading the tokenizer"))
                grow = functools.partial(queue.grow, ticket)
                try:
                    return await self._attempt(output, excluded, grow)
                except WorkerDied as error:
                    # It may have been killed from outside. A build that kills it does so again.
                    logs.event("worker_died", level=logging.WARNING, reason=str(error))
                    return await self._attempt(output, excluded, grow)
        logs.event("build_set_back", caller=self._caller)
        return await self._in_worker(output, excluded, large=True)

    def _queued(self) -> None:
        self._report(Progress("queued"))

    async def _attempt(
        self, output: Destination | None, excluded: Sequence[Path], grow: Callable[[bool], None]
    ) -> dict[str, Any]:
        reads_s3 = any(self._resolved.on_s3)
        try:
            async with closed_in_thread(self._cache.scratch.folder()) as scratch:
                task = Task(self._resolved, scratch, output, excluded)
                return await self._tools.pool.run(
                    task, self._report, while_large=grow, reads_s3=reads_s3
                )
        finally:
            # A file that changed is the better explanation of any failure, too.
            await asyncio.to_thread(self._inputs.check_after)

    def _lease(self, key: str) -> contextlib.AbstractAsyncContextManager[None]:
        return self._tools.leases.hold(key, lambda: self._report(Progress("building elsewhere")))

    def _failed(self, error: Exception) -> CalibfeedError:
        failure = failures.typed(error)
        metrics.BUILDS.labels("failed").inc()
        logs.event("build_failed", caller=self._caller, **failures.for_log(failure))
        return failure
