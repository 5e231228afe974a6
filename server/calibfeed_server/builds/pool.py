"""Worker processes. They start on demand, keep tokenizers loaded, and share the server's cores."""

import asyncio
from collections.abc import Callable
from typing import Any

from calibfeed.contract import errors
from calibfeed_server.builds.single_flight import Report
from calibfeed_server.builds.worker_handle import Job, Worker
from calibfeed_server.builds.worker_handle import WorkerDied as WorkerDied
from calibfeed_server.runtime import failures
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.store.local.disk import DiskFull


class Pool:
    """Gives each task a worker that suits it. `FairQueue` bounds how many run at once."""

    def __init__(self, settings: Settings) -> None:
        if settings.ray_address:
            failures.require("ray", "ray", "--ray-address")
        self._settings = settings
        self._cores = settings.build_cores
        self._idle: list[Worker] = []
        self._busy: list[Worker] = []  # The one that started first comes first.
        self._needing_torch: set[str] = set()  # Keys of tokenizers; see `hidden_torch`.
        self._starting = asyncio.Lock()

    @property
    def settings(self) -> Settings:
        return self._settings

    async def warm(self) -> None:
        """Starts a worker if there is none, for a build that is about to come."""
        async with self._starting:
            if not self._idle and not self._busy:
                self._idle.append(await Worker.start(self._settings, self._cores))

    async def run(
        self,
        task: Job,
        report: Report,
        *,
        while_large: Callable[[bool], None] = lambda long: None,
        reads_s3: bool = False,
    ) -> dict[str, Any]:
        """Runs a task in a worker, and returns its result.

        `while_large` is called again and again once the task has turned out to be large. It is
        told whether the task is also long, and may raise to stop it.
        """
        worker = await self._take(task.tokenizer_key, may_be_copy=not reads_s3)

        def watch() -> None:
            worker.allow(self._share(worker))
            if worker.large:
                while_large(worker.long)

        self._busy.append(worker)
        try:
            worker.allow(self._share(worker))
            answer = await worker.run(task, report, watch)
            self._idle.append(worker)
        except BaseException:
            await worker.stop()
            raise
        finally:
            self._busy.remove(worker)
            await self._trim(worker)
        if "needs_torch" in answer:
            self._needing_torch.add(task.tokenizer_key)
            return await self.run(task, report, while_large=while_large, reads_s3=reads_s3)
        if "error" in answer:
            kind = DiskFull if answer["disk_full"] else errors.BY_NAME[answer["error"]]
            raise kind(answer["message"])
        return dict(answer["result"])

    def _share(self, worker: Worker) -> int:
        """A busy worker's equal part of the cores. Each has at least one."""
        each, rest = divmod(self._cores, len(self._busy))
        return max(each + (self._busy.index(worker) < rest), 1)

    async def _take(self, tokenizer: str, may_be_copy: bool) -> Worker:
        """An idle worker, or else a copy of one that a large build occupies, or else a new one."""
        async with self._starting:
            for dead in [worker for worker in self._idle if not worker.alive]:
                self._idle.remove(dead)
                dead.close()
            with_torch = tokenizer in self._needing_torch

            def best(workers: list[Worker]) -> Worker | None:
                fitting = [
                    worker for worker in reversed(workers) if worker.with_torch == with_torch
                ]
                return max(fitting, key=lambda w: w.last_tokenizer == tokenizer, default=None)

            if worker := best([w for w in self._idle if may_be_copy or not w.original]):
                self._idle.remove(worker)
                return worker
            small = sum(not worker.large for worker in self._busy)
            if self._idle and len(self._idle) + small >= self._settings.workers:
                await self._idle.pop(0).stop()
            large = best([worker for worker in self._busy if worker.large])
            copy = await large.copy() if large and may_be_copy else None
            return copy or await Worker.start(self._settings, self._cores, with_torch)

    async def _trim(self, latest: Worker) -> None:
        """Stops the idle workers that are not worth keeping, now that `latest` has ended a task."""
        # A copy holds the files and the memory of the build that it was made in.
        unwanted = [w for w in self._idle if w.original and not w.original.large]
        # What one build left in memory must not count against the next.
        if latest.memory() > self._settings.max_build_memory // 2:
            unwanted.append(latest)
        kept = [worker for worker in self._idle if worker not in unwanted]
        kept.sort(key=lambda worker: worker.original is None)  # A copy will not last in any case.
        idle, self._idle = self._idle, kept[-self._settings.workers :]
        if stopping := [worker.stop() for worker in idle if worker not in self._idle]:
            await asyncio.gather(*stopping)

    async def close(self) -> None:
        await asyncio.gather(*(worker.stop() for worker in self._idle))
