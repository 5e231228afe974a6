"""The RPCs that show rows, and export and compare tables."""

import asyncio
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
from calibfeed_server.serving.decoded_rows import DecodedRow, choose_rows, decode_rows, decoder_of
from calibfeed_server.serving.diffs import Diff
from calibfeed_server.serving.exports import export
from calibfeed_server.store.bundles.writing import write_bundle
from calibfeed_server.store.local.cache import Cache

# Of each repeated field, in one message. Together they stay well below gRPC's 4 MiB.
_MOST_ITEMS = 32_768
_MOST_CHARACTERS = 131_072


class InspectionRpcs:
    def __init__(self, settings: Settings, cache: Cache, streams: OpenCalls) -> None:
        self._cache = cache
        self._streams = streams
        self._exports = OpenCalls(settings, "max_exports", "exports under way")
        # One thread, on which all calls take turns: inspection must not crowd out Fetch.
        self._thread = ThreadPoolExecutor(1, "calibfeed-inspection")

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def ReadRows(self, request: pb.ReadRowsRequest, context: Any) -> AsyncIterator[bytes]:
        refuse_unknown_fields(request)
        source = request.source if request.HasField("source") else None
        with self._streams:
            async with self._cache.reading(request.dataset_id, request.digest) as opened:

                def messages() -> Iterator[bytes]:
                    rows = choose_rows(opened, request.indexes, source)
                    for row in decode_rows(opened.table, rows, decoder_of(opened)):
                        yield from _encode_row(row)

                async for message in self._off_the_loop(opened.table.guarded(messages())):
                    yield message

    async def Export(self, request: pb.ExportRequest, context: Any) -> AsyncIterator[bytes]:
        refuse_unknown_fields(request)
        format = check_export_format("format", request.format)
        with self._exports:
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
