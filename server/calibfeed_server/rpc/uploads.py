"""The Upload RPC."""

import asyncio
import weakref
from collections.abc import AsyncIterator
from typing import Any

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.plurals import counted
from calibfeed.contract.recipe import check_digest
from calibfeed.v1 import dataset_pb2 as pb
from calibfeed_server.rpc.incoming import next_piece
from calibfeed_server.runtime import logs, metrics
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.store.local.cache import Cache
from calibfeed_server.store.local.uploads import check_size
from calibfeed_server.store.scratch import closed_in_thread


class UploadRpcs:
    def __init__(self, settings: Settings, cache: Cache) -> None:
        self._settings = settings
        self._cache = cache
        self._receiving: weakref.WeakValueDictionary[str, asyncio.Lock] = (
            weakref.WeakValueDictionary()
        )

    async def Upload(
        self, pieces: AsyncIterator[pb.UploadRequest], context: Any
    ) -> pb.UploadResponse:
        first = await next_piece(pieces)
        if first is None:
            raise InvalidRequest("An upload starts with a message that gives the digest and size.")
        check_size(first.size, "The file", self._settings)
        async with self._receiving.setdefault(check_digest(first.digest), asyncio.Lock()):
            if not await self._cache.in_thread(self._cache.uploads.has, first.digest):
                await context.send_initial_metadata(())
                await self._receive(first, pieces)
                logs.event("uploaded", digest=first.digest, bytes=first.size, caller=context.peer())
                await self._cache.count_upload(first.size)
        return pb.UploadResponse()

    async def _receive(
        self, first: pb.UploadRequest, rest: AsyncIterator[pb.UploadRequest]
    ) -> None:
        await asyncio.to_thread(self._cache.lay_out)
        async with closed_in_thread(self._cache.uploads.receive()) as incoming:
            piece: pb.UploadRequest | None = first
            while piece is not None:
                data = piece.data
                if incoming.size + len(data) > first.size:
                    stated = counted(first.size, "byte")
                    raise InvalidRequest(f"The upload is longer than its {stated}.")
                metrics.RECEIVED_BYTES.inc(len(data))
                # The next piece arrives while this one is hashed and written.
                _, _, piece = await asyncio.gather(
                    asyncio.to_thread(incoming.count, data),
                    asyncio.to_thread(incoming.store, data),
                    next_piece(rest),
                )
            await self._cache.in_thread(incoming.commit, first.digest)
