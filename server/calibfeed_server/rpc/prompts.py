"""The RPC that gives the prompts of a table's rows."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from calibfeed.contract.wire.blocks import MESSAGE_BYTES
from calibfeed.contract.wire.recipes import decode_recipe, refuse_unknown_fields
from calibfeed.v1 import dataset_pb2
from calibfeed.v1 import prompts_pb2 as pb
from calibfeed_server.builds.build import Missing
from calibfeed_server.builds.preparer import Preparer
from calibfeed_server.builds.prompts import write_prompts
from calibfeed_server.rpc.limits import OpenCalls
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.store.scratch import closed_in_thread


class PromptRpcs:
    def __init__(self, settings: Settings, preparer: Preparer, streams: OpenCalls) -> None:
        self._settings = settings
        self._preparer = preparer
        self._cache = preparer.tools.cache
        self._streams = streams

    async def ReadPrompts(
        self, request: pb.ReadPromptsRequest, context: Any
    ) -> AsyncIterator[pb.ReadPromptsResponse]:
        refuse_unknown_fields(request)
        with self._streams:
            async with closed_in_thread(self._cache.scratch.folder()) as folder:
                output = folder / "prompts.jsonl"
                writing = asyncio.create_task(self._write(request, output, context.peer()))
                silence = self._settings.heartbeat_seconds
                try:
                    while not (await asyncio.wait([writing], timeout=silence))[0]:
                        yield pb.ReadPromptsResponse()
                finally:
                    if writing.cancel():  # The caller has left. The worker ends before its folder.
                        await asyncio.wait([writing])
                if missing := writing.result():
                    files = dataset_pb2.MissingFiles(digests=missing.digests)
                    yield pb.ReadPromptsResponse(missing=files)
                    return
                with await asyncio.to_thread(output.open, "rb") as file:
                    while data := await asyncio.to_thread(file.read, MESSAGE_BYTES):
                        yield pb.ReadPromptsResponse(data=data)

    async def _write(
        self, request: pb.ReadPromptsRequest, output: Path, caller: str
    ) -> Missing | None:
        recipe = decode_recipe(request.recipe)
        async with self._cache.reading(request.dataset_id, request.digest) as table:
            resolved = await self._preparer.resolve(recipe, request.recipe.SerializeToString())
            resolved = await self._preparer.with_offline_copies(resolved)
            return await write_prompts(self._preparer.tools, resolved, table, output, caller)
