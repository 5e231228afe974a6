"""The RPCs that show rows, and export and compare tables."""

import asyncio
import contextlib
import dataclasses
import json
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from calibfeed.contract.formats import BUNDLE, check_export_format
from calibfeed.contract.wire.blocks import MESSAGE_BYTES
from calibfeed.contract.wire.recipes import refuse_unknown_fields
from calibfeed.v1 import rows_pb2 as pb
from calibfeed_server.rpc.limits import OpenCalls
from calibfeed_server.runtime import logs
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.serving.decoded_rows import (
    DecodedRow,
    Excerpt,
    Readable,
    choose_live_rows,
    choose_rows,
    decode_rows,
    decoder_of,
)
from calibfeed_server.serving.diffs import Diff
from calibfeed_server.serving.exports import export
from calibfeed_server.serving.shares import Indexes
from calibfeed_server.store.bundles.writing import write_bundle
from calibfeed_server.store.live.tables import LiveTables
from calibfeed_server.store.local.cache import Cache
from calibfeed_server.store.local.live_link import StillOpen

# Of each repeated field, in one message. Together they stay well below gRPC's 4 MiB.
_MOST_ITEMS = 32_768
_MOST_CHARACTERS = 131_072


class InspectionRpcs:
    def __init__(
        self, settings: Settings, cache: Cache, live: LiveTables, streams: OpenCalls
    ) -> None:
        self._live = live
        self._cache = cache
        self._streams = streams
        self._frozen_seconds = settings.frozen_seconds
        self._exports = OpenCalls(settings, "max_exports", "exports under way")
        # One thread, on which all calls take turns: inspection must not crowd out Fetch.
        self._thread = ThreadPoolExecutor(1, "calibfeed-inspection")

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def ReadRows(self, request: pb.ReadRowsRequest, context: Any) -> AsyncIterator[bytes]:
        refuse_unknown_fields(request)
        source = request.source if request.HasField("source") else None
        with self._streams:
            async with self._chosen_rows(request, source) as (opened, places, numbers):

                def messages() -> Iterator[bytes]:
                    decoded = decode_rows(opened.table, places, decoder_of(opened))
                    for row, number in zip(decoded, numbers, strict=True):
                        yield from _encode_row(dataclasses.replace(row, index=int(number)))

                async for message in self._off_the_loop(opened.table.guarded(messages())):
                    yield message

    @contextlib.asynccontextmanager
    async def _chosen_rows(
        self, request: pb.ReadRowsRequest, source: int | None
    ) -> AsyncIterator[tuple[Readable, Indexes, Indexes]]:
        """What holds the rows that are asked for, their places in it, and those in the table."""
        async with contextlib.AsyncExitStack() as stack:
            try:
                reading = self._cache.reading(request.dataset_id, request.digest)
                whole = await stack.enter_async_context(reading)
                rows = await asyncio.to_thread(choose_rows, whole, request.indexes, source)
                chosen: tuple[Readable, Indexes] = whole, rows
            except StillOpen as live:
                table = await self._live.get(live.id)
                rows = choose_live_rows(table.num_rows, request.indexes, source)
                held, places = await stack.enter_async_context(self._live.rows.taking(table, rows))
                chosen = Excerpt(held, table.terms, await self._live.folder(table)), places
            yield (*chosen, rows)

    async def Export(self, request: pb.ExportRequest, context: Any) -> AsyncIterator[bytes]:
        refuse_unknown_fields(request)
        format = check_export_format("format", request.format)
        with self._exports, self._streams:
            async with self._cache.reading(request.dataset_id, request.digest) as opened:
                id = opened.manifest["id"]
                logs.event("export", dataset=id, format=format, caller=context.peer())
                if format == BUNDLE:
                    pieces = write_bundle(opened, await self._cache.names.read())
                    files: Iterator[tuple[str, bytes]] = (("", piece) for piece in pieces)
                else:
                    files = export(opened, format)

                def messages() -> Iterator[bytes]:
                    for name, data in files:
                        for start in range(0, len(data), MESSAGE_BYTES):
                            part = data[start : start + MESSAGE_BYTES]
                            yield pb.ExportResponse(name=name, data=part).SerializeToString()

                async for message in self._off_the_loop(opened.table.guarded(messages())):
                    # An export that nobody reads does no work, and counts only as a stream.
                    with self._exports.uncounted_after(self._frozen_seconds):
                        yield message

    async def Diff(self, request: pb.DiffRequest, context: Any) -> pb.DiffResponse:
        refuse_unknown_fields(request)
        with self._streams:
            async with self._cache.reading(request.a) as a, self._cache.reading(request.b) as b:
                diff = Diff(a, b, decoder_of)
                async for _ in self._off_the_loop(b"" for _ in diff.steps()):
                    pass
        return pb.DiffResponse(diff_json=json.dumps(diff.result))

    async def _off_the_loop(self, messages: Iterator[bytes]) -> AsyncIterator[bytes]:
        """Makes each message in the thread, and only once the one before it was sent."""
        run = asyncio.get_running_loop().run_in_executor
        while (message := await run(self._thread, next, messages, None)) is not None:
            yield message


def _encode_row(row: DecodedRow) -> Iterator[bytes]:
    tensors = [pb.TensorInfo(name=n, dtype=dtype, shape=shape) for n, dtype, shape in row.tensors]
    parts = [pb.Row(index=row.index, source=row.source, tensors=tensors)]

    def part(number: int) -> pb.Row:
        if number == len(parts):
            parts.append(pb.Row())
        return parts[number]

    for number, start in enumerate(range(0, len(row.input_ids), _MOST_ITEMS)):
        span = slice(start, start + _MOST_ITEMS)
        part(number).input_ids.extend(row.input_ids[span])
        part(number).loss_mask.extend(map(bool, row.loss_mask[span]))
        part(number).records.extend(pb.Record(file=f, index=at) for f, at in row.records[span])
    size = 0
    for piece in row.pieces:
        for start in range(0, len(piece.text) or 1, _MOST_CHARACTERS):
            text = piece.text[start : start + _MOST_CHARACTERS]
            part(size // _MOST_CHARACTERS).pieces.add(**dataclasses.asdict(piece) | {"text": text})
            size += min(len(text) + 4, _MOST_CHARACTERS)
    for each in parts:
        yield pb.ReadRowsResponse(row=each, continues=each is not parts[-1]).SerializeToString()
