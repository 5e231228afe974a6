"""The Import RPC, which stores a table that some server has exported as one file."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from calibfeed.contract.errors import NotFound
from calibfeed.contract.wire.recipes import refuse_unknown_fields
from calibfeed.v1 import names_pb2 as pb
from calibfeed_server.rpc.auth import admin_only
from calibfeed_server.rpc.descriptions import dataset_message
from calibfeed_server.rpc.incoming import next_piece
from calibfeed_server.rpc.limits import OpenCalls
from calibfeed_server.runtime import logs, metrics
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.store import manifest as manifests
from calibfeed_server.store import origins
from calibfeed_server.store.bundles.checks import check_companions, check_table
from calibfeed_server.store.bundles.reading import BundleReader
from calibfeed_server.store.local.cache import Cache
from calibfeed_server.store.local.tables import Entry
from calibfeed_server.store.manifest import Manifest
from calibfeed_server.store.naming import Labels, Naming
from calibfeed_server.store.scratch import closed_in_thread
from calibfeed_server.store.table import TABLE_FILE


class ImportRpcs:
    def __init__(self, settings: Settings, cache: Cache) -> None:
        self._settings = settings
        self._cache = cache
        self._naming = Naming(settings, cache)
        self._imports = OpenCalls(settings, "max_exports", "imports under way")
        self._publishing = asyncio.Lock()  # Or two imports could each find room for one.

    @admin_only
    async def Import(
        self, requests: AsyncIterator[pb.ImportRequest], context: Any
    ) -> pb.ImportResponse:
        with self._imports:
            options = await next_piece(requests) or pb.ImportRequest()
            refuse_unknown_fields(options)
            reader = BundleReader(functools.partial(_next_bytes, [options], requests))
            contents = await reader.contents()
            names = list(options.names) if options.rename else contents.names
            manifest, labels = contents.manifest, Labels(names, options.move, contents.tags)
            was_there = await self._admit(manifest, labels)
            await asyncio.to_thread(self._cache.lay_out)
            await self._cache.free_disk(manifests.size(manifest))
            async with closed_in_thread(self._cache.scratch.folder()) as scratch:
                (folder := scratch / "table").mkdir()
                await reader.unpack(manifest, folder)
                await asyncio.to_thread(check_companions, folder)
                longest = await asyncio.to_thread(check_table, folder, manifest)
                self._settings.enforce("max_seq_len", longest, f"A row of {longest:,} tokens")
                # Once it is published, it gets its names even if the caller has left.
                keeping = asyncio.create_task(self._keep(folder, manifest, labels))
                try:
                    entry = await asyncio.shield(keeping)
                finally:
                    await asyncio.wait([keeping])
        logs.event("imported", dataset=entry.id, cache_hit=was_there, caller=context.peer())
        await self._cache.make_room(keep=entry.id)
        catalog = await self._cache.names.read_or_recall()
        dataset = await asyncio.to_thread(dataset_message, entry, catalog)
        return pb.ImportResponse(dataset=dataset, cache_hit=was_there)

    async def _admit(self, manifest: Manifest, labels: Labels) -> bool:
        """Raises if the table may not be stored. Returns whether it is there already."""
        size, rows = manifests.size(manifest), manifest["files"][TABLE_FILE]["size"]
        self._settings.enforce("max_table_bytes", rows, f"The table, at {rows:,} bytes,")
        for limit in ("max_upload_bytes", "cache_size"):
            self._settings.enforce(limit, size, f"The file, at {size:,} bytes,")
        earlier = None
        with contextlib.suppress(NotFound):
            earlier = await self._cache.describe(manifest["id"])
            origins.refuse_other_rows(earlier.manifest, manifest)
        await self._naming.check_import(manifest["id"], size, labels)
        return earlier is not None

    async def _keep(self, folder: Path, manifest: Manifest, labels: Labels) -> Entry:
        origin = {"kind": "imported", "time": time.time()}
        if first := origins.first_of(manifest):
            origin["first"] = first
        facts = {k: v for k, v in manifest.items() if k not in ("files", "format_version")}
        async with self._publishing:
            await self._admit(manifest, labels)  # Much may have changed while the file came.
            entry = await self._cache.publish(folder, facts | {"origin": origin})
            await self._naming.label(entry.id, labels)
        return entry


async def _next_bytes(
    waiting: list[pb.ImportRequest], requests: AsyncIterator[pb.ImportRequest]
) -> bytes | None:
    if (request := waiting.pop() if waiting else await next_piece(requests)) is None:
        return None
    data = request.data
    metrics.RECEIVED_BYTES.inc(len(data))
    return data
