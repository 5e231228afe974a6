"""The RPCs that open, fill and seal live tables."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from calibfeed.contract.live import check_put_source
from calibfeed.contract.names import check_name
from calibfeed.contract.plan import label
from calibfeed.contract.recipe import Source
from calibfeed.contract.wire.framing import WholePut
from calibfeed.contract.wire.puts import BareRows, malformed
from calibfeed.contract.wire.recipes import decode_recipe, decode_source, refuse_unknown_fields
from calibfeed.v1 import dataset_pb2
from calibfeed.v1 import live_pb2 as pb
from calibfeed_server.builds.build import Missing
from calibfeed_server.builds.live.opening import Opener
from calibfeed_server.builds.live.putting import Putter
from calibfeed_server.builds.live.sealing import Sealer
from calibfeed_server.builds.live.tasks import Records
from calibfeed_server.builds.preparer import Preparer
from calibfeed_server.rpc.descriptions import dataset_message
from calibfeed_server.rpc.incoming import next_piece
from calibfeed_server.rpc.limits import OpenCalls
from calibfeed_server.rpc.references import with_table_ids
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.store.live.tables import LiveTables

_KEYS_A_MESSAGE = 4096
_PLAIN_SOURCE = Source("The put")


def _source(first: pb.PutRequest) -> Source:
    if not first.HasField("source"):
        return _PLAIN_SOURCE
    first.source.location.name = _PLAIN_SOURCE.label
    check_put_source(source := decode_source(first.source))
    return source


class WritingRpcs:
    def __init__(self, settings: Settings, preparer: Preparer, live: LiveTables) -> None:
        self._settings = settings
        self._preparer, self._cache = preparer, preparer.tools.cache
        self._live = live
        self._opener = Opener(settings, preparer.tools, live)
        self._putter = Putter(settings, preparer.tools, live)
        self._sealer = Sealer(settings, preparer.tools, live)
        self._puts = OpenCalls(settings, "max_queued_builds", "puts under way")

    async def OpenWriter(
        self, request: pb.OpenWriterRequest, context: Any
    ) -> pb.OpenWriterResponse:
        refuse_unknown_fields(request)
        name = check_name(request.name)
        if request.HasField("recipe"):
            async with with_table_ids(decode_recipe(request.recipe), self._cache) as fixed:
                key = request.recipe.SerializeToString() + fixed.ids
                resolved = await self._preparer.resolve(fixed.recipe, key)
                table = await self._opener.open(name, resolved, context.peer())
        else:
            table = await self._opener.join(name)
        if isinstance(table, Missing):
            return pb.OpenWriterResponse(missing=dataset_pb2.MissingFiles(digests=table.digests))
        return pb.OpenWriterResponse(live_id=table.id, sealed=table.ended)

    async def Put(self, pieces: AsyncIterator[pb.PutRequest], context: Any) -> pb.PutResponse:
        with self._puts:
            if (first := await next_piece(pieces)) is None:
                raise malformed("it has no message")
            return await self._put(first, *await self._receive(first, pieces), context.peer())

    async def PutAtOnce(self, request: WholePut, context: Any) -> pb.PutAtOnceResponse:
        return pb.PutAtOnceResponse(put=await self._put_whole(request, context.peer()))

    async def PutEach(
        self, requests: AsyncIterator[WholePut], context: Any
    ) -> AsyncIterator[pb.PutEachResponse]:
        caller = context.peer()
        while not self._live.draining and (request := await next_piece(requests)):
            yield pb.PutEachResponse(put=await self._put_whole(request, caller))

    async def _put_whole(self, request: WholePut, caller: str) -> pb.PutResponse:
        with self._puts:
            lines, tokens = request.put.lines, request.tokens
            self._check_size(len(lines) + len(tokens))
            return await self._put(request.put, lines, tokens, caller)

    async def _put(
        self, first: pb.PutRequest, lines: bytes, tokens: memoryview, caller: str
    ) -> pb.PutResponse:
        refuse_unknown_fields(first)
        key, source = label("key", first.key), _source(first)
        note = first.note and label("note", first.note)
        if not first.row_lengths:
            records = Records(key, source, lines, bytes(tokens), note=note)
        elif lines or first.HasField("source"):
            raise malformed("it has row_lengths beside lines or a source")
        else:
            bare = BareRows.received(tokens, first.row_lengths, first.narrow)
            records = Records(key, source, bare=bare, note=note)
        table = await self._live.get(first.live_id, fresh=False)
        added = await self._putter.put(table, records, caller)
        put = table.puts[number := table.numbers[key]]
        return pb.PutResponse(
            report_json=put.as_json(put.report).decode(),
            first_row=table.rows_before[number],
            repeated=not added,
        )

    async def _receive(
        self, first: pb.PutRequest, rest: AsyncIterator[pb.PutRequest]
    ) -> tuple[bytes, memoryview]:
        lines, tokens, size = [], [], 0
        piece: pb.PutRequest | None = first
        while piece is not None:
            lines.append(piece.lines)
            tokens.append(piece.tokens)
            self._check_size(size := size + len(lines[-1]) + len(tokens[-1]))
            piece = await next_piece(rest)
        return b"".join(lines), memoryview(b"".join(tokens))

    def _check_size(self, size: int) -> None:
        self._settings.enforce("max_put_bytes", size, "The size of the put's records")

    async def ListPuts(
        self, request: pb.ListPutsRequest, context: Any
    ) -> AsyncIterator[pb.ListPutsResponse]:
        table = await self._live.get(request.live_id)
        listed = [(key, table.puts[number].report) for key, number in table.numbers.items()]
        for start in range(0, len(listed), _KEYS_A_MESSAGE):
            reports = dict(listed[start : start + _KEYS_A_MESSAGE])
            yield pb.ListPutsResponse(
                keys=reports,
                notes={key: report["note"] for key, report in reports.items() if "note" in report},
                cut_keys=[key for key, report in reports.items() if report["tokens_cut"]],
            )

    async def Seal(self, request: pb.SealRequest, context: Any) -> AsyncIterator[pb.SealResponse]:
        # A task of its own, which goes on if the caller leaves.
        sealing = asyncio.ensure_future(self._sealer.seal(await self._live.get(request.live_id)))
        sealing.add_done_callback(lambda done: done.cancelled() or done.exception())
        while not (await asyncio.wait([sealing], timeout=self._settings.heartbeat_seconds))[0]:
            yield pb.SealResponse()
        entry, catalog = sealing.result(), await self._cache.names.read_or_recall()
        yield pb.SealResponse(dataset=await asyncio.to_thread(dataset_message, entry, catalog))
