"""Fetch, and the calls that show plans and dynamic jobs."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Callable
from dataclasses import asdict, replace
from typing import Any, TypeVar

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.live import check_plan, is_live_digest
from calibfeed.contract.plan import MOST_CLAIMS, Plan, Position, label
from calibfeed.contract.wire.batches import decode_fields, encode_block
from calibfeed.contract.wire.recipes import refuse_unknown_fields
from calibfeed.v1 import fetch_pb2, job_pb2
from calibfeed_server.rpc.auth import admin_only
from calibfeed_server.rpc.limits import OpenCalls
from calibfeed_server.rpc.live_delivery import LiveFetch
from calibfeed_server.runtime import logs, metrics
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.serving import shares, widths
from calibfeed_server.serving.claiming import Claiming, make_ask
from calibfeed_server.serving.gathering import Sizes, check_extra_tensor, gather
from calibfeed_server.serving.holds import Holds
from calibfeed_server.serving.ledger.claims import Grant, Job, Ledger
from calibfeed_server.serving.live import LiveReader
from calibfeed_server.serving.orders import Orders
from calibfeed_server.serving.shares import Indexes, Share
from calibfeed_server.store.live.tables import LiveTables
from calibfeed_server.store.local.cache import Cache
from calibfeed_server.store.local.readers import Opened
from calibfeed_server.store.manifest import table_digest

T = TypeVar("T")

# Arithmetic on more rows than this would hold up other streams for longer than a thread takes.
_MOST_INLINE_ROWS = 16384


class DeliveryRpcs:
    def __init__(
        self, settings: Settings, cache: Cache, live: LiveTables, ledger: Ledger, streams: OpenCalls
    ) -> None:
        self._settings = settings
        self._cache = cache
        self._live = live
        self._orders = Orders()
        self._holds = Holds(cache, settings)
        self._ledger = ledger
        self._claiming = Claiming(ledger, live)
        self._streams = streams

    async def Fetch(self, request: fetch_pb2.FetchRequest, context: Any) -> AsyncIterator[bytes]:
        plan, position = self._check_fetch(request)
        with self._streams:
            sizes = Sizes.for_stream(self._streams.count, dynamic=plan.dynamic)
            if is_live_digest(request.digest):
                if request.most_tokens:
                    raise widths.too_wide_while_live(request.most_tokens)
                table = await self._live.for_reader(request.dataset_id, request.digest)
                _log_fetch(table.id, plan, position, context)
                reader = LiveReader(self._settings, self._live, table)
                call = LiveFetch(request, plan, table, reader, self._claiming, sizes)
                async with contextlib.aclosing(call.messages(position)) as batches:
                    async for message in batches:
                        yield message
                return
            async with self._cache.reading(request.dataset_id, request.digest) as opened:
                check_plan(plan, opened.manifest, self._settings.embedded, position.row_offset)
                if most := request.most_tokens:
                    has_targets = "target" in opened.manifest["recipe"]["sources"][0]
                    check = functools.partial(widths.check_width, has_targets=has_targets)
                    await _compute(opened.table.num_rows, lambda: check(opened.table, most))
                _log_fetch(opened.manifest["id"], plan, position, context)
                share, opening = await self._choose(request, opened, plan, position)
                vocab_size = opened.manifest["model"]["vocab_size"]
                extras = set(request.extra_tensors)
                blocks = gather(opened.table, share, plan.batch_size, extras, vocab_size, sizes)
                messages = (each for block in blocks for each in encode_block(block, sizes.most))
                for message in opened.table.guarded(messages):
                    metrics.SENT_BYTES.inc(len(message))
                    yield opening + message  # Joined, they parse as one message.
                    opening = b""
                if opening:
                    yield opening

    async def ListShares(
        self, request: fetch_pb2.ListSharesRequest, context: Any
    ) -> fetch_pb2.ListSharesResponse:
        refuse_unknown_fields(request)
        if request.plan.layout == "dynamic":
            raise InvalidRequest("A dynamic layout has no shares in advance. Name a static one.")
        plan, position = self._check_plan(request.plan), Position(epoch=request.epoch)
        self._settings.enforce("max_streams", plan.dp_size, f"dp_size={plan.dp_size}")
        async with self._cache.reading(request.dataset_id) as opened:
            plan.check_table(opened.table.num_rows)
            order = await self._order(opened, plan, position)
        lengths = opened.table.input_ids.lengths

        def describe(dp_rank: int) -> fetch_pb2.Share:
            share = shares.static_share(order, lengths, replace(plan, dp_rank=dp_rank))
            return _summary(share, lengths, plan)

        described = await asyncio.to_thread(list, map(describe, range(plan.dp_size)))
        return fetch_pb2.ListSharesResponse(
            dataset_id=opened.manifest["id"], num_rows=len(order), shares=described
        )

    async def ListJobs(
        self, request: job_pb2.ListJobsRequest, context: Any
    ) -> AsyncIterator[job_pb2.ListJobsResponse]:
        for job in await self._ledger.jobs():
            yield job_pb2.ListJobsResponse(job=_encode_job(job))

    @admin_only
    async def DeleteJob(
        self, request: job_pb2.DeleteJobRequest, context: Any
    ) -> job_pb2.DeleteJobResponse:
        await self._ledger.remove(label("The job's name", request.name))
        self._holds.release_job(request.name)
        logs.event("job_removed", job=request.name, caller=context.peer())
        return job_pb2.DeleteJobResponse()

    def _check_plan(self, message: fetch_pb2.Plan) -> Plan:
        plan = decode_fields(message, Plan)
        self._settings.enforce("max_batch_size", plan.batch_size, f"batch_size={plan.batch_size}")
        return plan

    def _check_fetch(self, request: fetch_pb2.FetchRequest) -> tuple[Plan, Position]:
        refuse_unknown_fields(request)
        plan = self._check_plan(request.plan)
        for name in request.extra_tensors:
            check_extra_tensor("each of extra_tensors", name)
        if plan.dynamic and not 1 <= request.max_batches <= MOST_CLAIMS:
            raise InvalidRequest(
                f"A dynamic layout claims max_batches at once, so it must be from 1 to "
                f"{MOST_CLAIMS}, not {request.max_batches}."
            )
        return plan, decode_fields(request.position, Position)

    async def _order(self, opened: Opened, plan: Plan, position: Position) -> Indexes:
        lengths, seed = opened.table.input_ids.lengths, opened.manifest["recipe"]["seed"]
        digest = table_digest(opened.manifest)
        return await self._orders.get(digest, lengths, plan, seed, position.epoch)

    async def _choose(
        self, request: fetch_pb2.FetchRequest, opened: Opened, plan: Plan, position: Position
    ) -> tuple[Share, bytes]:
        """The rows to send, and the fields that the first message has beside its own."""
        order = await self._order(opened, plan, position)
        lengths, size = opened.table.input_ids.lengths, plan.batch_size
        opening = fetch_pb2.FetchResponse()
        if plan.dynamic:
            grant = await self._claim(request, opened, plan, position)
            opening.job_token = grant.token
            whole, share = Share(order), shares.claimed_share(order, size, grant.batches)
        else:
            whole = await _compute(
                len(order) // plan.dp_size,
                lambda: shares.static_share(order, lengths, plan, position.row_offset),
            )
            stop = (position.step + request.max_batches) * size if request.max_batches else None
            share = whole.part(position.step * size, stop)
        if request.summarize:
            summary = await _compute(len(whole.rows), lambda: _summary(whole, lengths, plan))
            opening.summary.CopyFrom(summary)
        return share, opening.SerializeToString()

    async def _claim(
        self, request: fetch_pb2.FetchRequest, opened: Opened, plan: Plan, position: Position
    ) -> Grant:
        id, digest = opened.manifest["id"], table_digest(opened.manifest)
        batches = plan.batches(opened.table.num_rows)
        ask = make_ask(plan, position, request.max_batches, request.job_token, id, digest, batches)
        grant = await self._claiming.claim(ask)
        group = (ask.task, ask.epoch, ask.dp_rank)
        if len(grant.batches) == ask.count:
            self._holds.keep(ask.job, group, id)
        else:
            self._holds.release(ask.job, group)
        return grant


async def _compute(rows: int, work: Callable[[], T]) -> T:
    return work() if rows <= _MOST_INLINE_ROWS else await asyncio.to_thread(work)


def _summary(share: Share, lengths: Indexes, plan: Plan) -> fetch_pb2.Share:
    return fetch_pb2.Share(**asdict(shares.summarize(share, lengths, plan.batch_size)))


def _log_fetch(id: str, plan: Plan, position: Position, context: Any) -> None:
    # A dynamic pass calls again for every few batches.
    level = logging.DEBUG if plan.dynamic and position.step else logging.INFO
    fields = {"dataset": id, **vars(plan), **vars(position)}
    logs.event("fetch", level=level, **fields, caller=context.peer())


def _encode_job(job: Job) -> job_pb2.Job:
    passes = [
        job_pb2.JobPass(
            task=each.task,
            epoch=each.epoch,
            dataset_id=each.terms.dataset_id,
            dp_size=each.terms.dp_size,
            batch_size=each.terms.batch_size,
            batches=each.terms.batches,
            claimed=each.claimed,
        )
        for each in job.passes
    ]
    return job_pb2.Job(name=job.name, last_used=job.last_used, expires=job.expires, passes=passes)
