"""Fetch on a live table: batches as they fill, until the seal."""

import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from dataclasses import dataclass

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.live import check_live_plan, live_digest
from calibfeed.contract.plan import Plan, Position
from calibfeed.contract.wire.batches import encode_block, encode_id_rows
from calibfeed.contract.wire.blocks import Block
from calibfeed.v1 import fetch_pb2
from calibfeed_server.runtime import metrics
from calibfeed_server.serving.claiming import Claiming, make_ask
from calibfeed_server.serving.gathering import Sizes
from calibfeed_server.serving.live import (
    LiveReader,
    claimed_part,
    full_batches,
    rows_for_batch,
    strided_part,
)
from calibfeed_server.serving.shares import Share
from calibfeed_server.store.live.table import LiveTable

# A strided share is worked out so many rows at a time.
_ROWS_AT_ONCE = 4096
# A call looks at the shelf first if this server has not for so long. A wake-up may have been lost.
_TRUSTED_SECONDS = 1.0

_MORE = fetch_pb2.FetchResponse(more=True).SerializeToString()


@dataclass(frozen=True)
class LiveFetch:
    """One call. If it ends before the share does, its last message says `more`."""

    request: fetch_pb2.FetchRequest
    plan: Plan
    table: LiveTable
    reader: LiveReader
    claiming: Claiming
    sizes: Sizes

    async def messages(self, position: Position) -> AsyncGenerator[bytes, None]:
        if not self.request.follows_more:
            raise InvalidRequest(
                f"The table {self.table.id} is live, and this client would take a pause for its "
                "end. Upgrade calibfeed, or open the table again after its seal."
            )
        check_live_plan(self.plan)
        if time.monotonic() - self.table.refreshed_at > _TRUSTED_SECONDS:
            await self.table.refresh()
        stream = self._claimed(position) if self.plan.dynamic else self._strided(position)
        async for message in stream:
            yield message

    async def _strided(self, position: Position) -> AsyncIterator[bytes]:
        table, plan, asked = self.table, self.plan, self.request.max_batches
        offset, step = position.row_offset, position.step
        stop = step + asked if asked else None
        while step != stop and await self.reader.wait_for(rows_for_batch(plan, offset, step)):
            most = max(1, _ROWS_AT_ONCE // plan.batch_size)
            most = most if stop is None else min(most, stop - step)
            share = strided_part(plan, offset, step, most, table.num_rows, table.ended)
            if not len(share.rows):
                return
            async for message in self._send(share):
                yield message
            step += plan.batches(len(share.rows))
        yield _MORE

    async def _claimed(self, position: Position) -> AsyncIterator[bytes]:
        table, plan, request = self.table, self.plan, self.request
        while True:
            ended, full = table.ended, full_batches(plan, table)
            terms = (table.id, live_digest(table.id), full)
            ask = make_ask(
                plan, position, request.max_batches, request.job_token, *terms, growing=not ended
            )
            grant = await self.claiming.claim(ask)
            one_more = (full + 1) * plan.batch_size
            if grant.batches or ended or not await self.reader.wait_for(one_more):
                break
        if grant.batches and grant.batches[-1] >= full:  # Claimed through a server that knew more.
            await table.refresh()
        share = claimed_part(plan.batch_size, grant.batches, table.num_rows)
        opening = fetch_pb2.FetchResponse(job_token=grant.token, more=not ended)
        async for message in self._send(share, opening):
            yield message

    async def _send(
        self, share: Share, first: fetch_pb2.FetchResponse | None = None
    ) -> AsyncIterator[bytes]:
        """The share's messages. The first has the fields of `first` too, and is always sent."""
        first = first or fetch_pb2.FetchResponse()
        if self.table.media_model:
            first.model_json = json.dumps(self.table.terms["model"] | self.table.media_model)
        opening, extras = first.SerializeToString(), set(self.request.extra_tensors)
        async for block in self.reader.blocks(share, self.plan.batch_size, extras, self.sizes):
            for message in self._encoded(block):
                metrics.SENT_BYTES.inc(len(message))
                yield opening + message
                opening = b""
        if opening:
            yield opening

    def _encoded(self, block: Block | list[memoryview]) -> Iterable[bytes]:
        if isinstance(block, Block):
            return encode_block(block, self.sizes.most)
        return [encode_id_rows(block)]
