"""The RPCs that make, describe and remove tables."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from calibfeed.contract.errors import NotFound, Unavailable
from calibfeed.contract.recipe import Recipe
from calibfeed.contract.wire.recipes import decode_recipe
from calibfeed.v1 import dataset_pb2 as pb
from calibfeed_server.builds.answers import Answer
from calibfeed_server.builds.build import Missing, Ready
from calibfeed_server.builds.live.sealing import seal_lease
from calibfeed_server.builds.preparer import Preparer
from calibfeed_server.rpc.auth import admin_only
from calibfeed_server.rpc.descriptions import dataset_message, without_manifest
from calibfeed_server.rpc.references import with_table_ids
from calibfeed_server.runtime import logs
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.store import origins
from calibfeed_server.store.catalog import Catalog
from calibfeed_server.store.live.tables import LiveTables
from calibfeed_server.store.local.cache import Cache
from calibfeed_server.store.local.tables import Entry


def _prepared(answer: Answer, catalog: Catalog) -> pb.PrepareResponse:
    entry = answer.ready.entry
    dataset = without_manifest(entry, catalog)
    prepared = pb.Prepared(dataset=dataset, cache_hit=answer.ready.cache_hit, notes=answer.notes)
    if origins.kind_of(entry.manifest) == "imported":
        prepared.notes.append(
            f"The table {entry.id} was imported. This server did not build it, and has not "
            "checked its rows against the recipe."
        )
    prepared.earlier_id = answer.earlier_id
    response = pb.PrepareResponse(prepared=prepared)
    # The manifest may be large, and each message that is put into another is copied.
    response.prepared.dataset.manifest_json = answer.manifest_json
    return response


class DatasetRpcs:
    def __init__(
        self, settings: Settings, cache: Cache, live: LiveTables, preparer: Preparer
    ) -> None:
        self._live = live
        self._settings = settings
        self._cache = cache
        self._preparer = preparer

    async def Prepare(
        self, request: pb.PrepareRequest, context: Any
    ) -> AsyncIterator[pb.PrepareResponse]:
        on_other_ranks = self._preparer.launches.arrive(request.launch)
        async with (
            with_table_ids(decode_recipe(request.recipe), self._cache) as fixed,
            contextlib.aclosing(self._prepare(request, fixed.recipe, fixed.ids, context)) as events,
        ):
            async for event in events:
                if event.HasField("prepared"):
                    others = await on_other_ranks(event.prepared.dataset.id)
                    event.prepared.notes.extend([*fixed.notes, *others])
                yield event

    async def _prepare(
        self, request: pb.PrepareRequest, recipe: Recipe, ids: bytes, context: Any
    ) -> AsyncGenerator[pb.PrepareResponse, None]:
        key = request.recipe.SerializeToString() + ids
        version_1 = request.pipeline_version == 1 or not request.HasField("pipeline_version")
        if not version_1 and (answer := await self._preparer.recall(recipe, key, context.peer())):
            yield _prepared(answer, await self._cache.names.read_or_recall())
            return
        resolved = await self._preparer.resolve(recipe, key)
        if version_1:
            resolved = dataclasses.replace(resolved, prefers_version_1=True)
        resolved = await self._preparer.with_offline_copies(resolved)
        async with contextlib.aclosing(self._preparer.prepare(resolved, context.peer())) as updates:
            async for update in updates:
                if isinstance(update, Ready):
                    answer = await asyncio.to_thread(self._preparer.answer, resolved, key, update)
                    yield _prepared(answer, await self._cache.names.read_or_recall())
                elif isinstance(update, Missing):
                    yield pb.PrepareResponse(missing=pb.MissingFiles(digests=update.digests))
                else:
                    wanted = resolved.recipe.num_samples
                    progress = pb.Progress(rows_wanted=wanted, **dataclasses.asdict(update))
                    yield pb.PrepareResponse(progress=progress)

    async def GetDataset(
        self, request: pb.GetDatasetRequest, context: Any
    ) -> pb.GetDatasetResponse:
        return pb.GetDatasetResponse(
            dataset=await self._described(await self._cache.describe(request.id))
        )

    async def _described(self, entry: Entry) -> pb.Dataset:
        catalog = await self._cache.names.read_or_recall()
        return await asyncio.to_thread(dataset_message, entry, catalog)

    async def ListDatasets(
        self, request: pb.ListDatasetsRequest, context: Any
    ) -> AsyncIterator[pb.ListDatasetsResponse]:
        catalog = await self._cache.names.read()
        entries = await self._live.entries() + await self._cache.entries()
        for entry in sorted(entries, key=lambda entry: -entry.last_used):
            dataset = await asyncio.to_thread(dataset_message, entry, catalog)
            yield pb.ListDatasetsResponse(dataset=dataset)

    @admin_only
    async def DeleteDataset(
        self, request: pb.DeleteDatasetRequest, context: Any
    ) -> pb.DeleteDatasetResponse:
        id = await self._cache.expand(request.id)
        async with contextlib.AsyncExitStack() as stack:
            if await self._live.is_open(id):  # A seal under way would bring its rows back.
                await stack.enter_async_context(seal_lease(self._preparer.tools, id))
            id = await self._live.sealed_as(id) or id
            if request.uploads:  # First, since only the table says which they are.
                await self._remove_uploads(id)
            names = await self._remove(id)
        logs.event("removed", dataset=id, names=names, caller=context.peer())
        return pb.DeleteDatasetResponse(id=id, names=names, uploads=request.uploads)

    async def _remove_uploads(self, id: str) -> None:
        recipe = (await self._cache.describe(id)).manifest["recipe"]
        sources = [*recipe["sources"], recipe.get("like") or {}]
        digests = {file["digest"] for source in sources for file in source.get("files", ())}
        if await self._cache.in_thread(self._cache.uploads.remove, digests):
            raise Unavailable(
                f"A build is reading an upload of the table {id}, so the table was not removed. "
                "Try again when that build has ended."
            )

    async def _remove(self, id: str) -> list[str]:
        """Removes a table of any kind with its names, and returns those."""
        has_names = bool(await self._cache.names.of(id))
        try:
            await self._cache.remove(id)
        except NotFound:
            # Names that have lost their table are still removed.
            if not (has_names or await self._live.is_open(id)):
                raise
        names = []
        for each in (*await self._live.remove(id), id):
            names += await self._cache.names.remove_all(each)
        return names

    @admin_only
    async def PinDataset(
        self, request: pb.PinDatasetRequest, context: Any
    ) -> pb.PinDatasetResponse:
        entry = await self._cache.describe(request.id)
        if not entry.permanent:
            entry = await self._cache.pin(entry.id, request.pinned)
        logs.event("pinned", dataset=entry.id, pinned=entry.pinned, caller=context.peer())
        return pb.PinDatasetResponse(dataset=await self._described(entry))

    @admin_only
    async def CollectGarbage(
        self, request: pb.CollectGarbageRequest, context: Any
    ) -> pb.CollectGarbageResponse:
        limit = request.max_bytes if request.HasField("max_bytes") else None
        collected = await self._cache.gc(limit)
        return pb.CollectGarbageResponse(**dataclasses.asdict(collected))
