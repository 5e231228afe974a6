"""A reader of a live table: which of its batches are full, and the wait for more."""

import time
from collections.abc import AsyncIterator, Collection
from dataclasses import replace

import numpy as np

from calibfeed.contract.errors import Unavailable
from calibfeed.contract.plan import Plan
from calibfeed.contract.wire.blocks import Block, Tensor
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.serving.gathering import ROW_BYTES, Sizes, columns_read, gather
from calibfeed_server.serving.shares import Indexes, Share
from calibfeed_server.store.live.table import LiveTable
from calibfeed_server.store.live.tables import LiveTables


def strided_part(plan: Plan, offset: int, step: int, most: int, rows: int, ended: bool) -> Share:
    """Up to `most` batches of a strided share, from `step`, that no later put can change.

    The share starts at the row `offset`. After the end it is the static share of the same rows.
    """
    size, first = plan.batch_size, min(offset, rows) + plan.dp_rank
    own = len(range(first, rows, plan.dp_size))
    # A batch of tail="drop" is kept only if every other share has its batch of that step.
    is_known = ended or plan.tail == "drop"
    ready = plan.share_rows(max(rows - offset, 0)) if is_known else own // size * size
    start = min(step * size, ready)
    stop = min(start + most * size, ready)
    chosen = np.arange(first + start * plan.dp_size, first + stop * plan.dp_size, plan.dp_size)
    repeats = max(0, stop - max(start, own))
    return Share(chosen % rows if repeats else chosen, repeats)


def rows_for_batch(plan: Plan, offset: int, step: int) -> int:
    """How many rows an open table needs before `strided_part` has the batch at `step`."""
    later_ranks = 0 if plan.tail == "drop" else plan.dp_size - 1 - plan.dp_rank
    return offset + (step + 1) * plan.batch_size * plan.dp_size - later_ranks


def full_batches(plan: Plan, table: LiveTable) -> int:
    """How many batches a dynamic job may claim now. A short one waits for the end."""
    return plan.batches(table.num_rows) if table.ended else table.num_rows // plan.batch_size


def claimed_part(batch_size: int, batches: list[int], rows: int) -> Share:
    chosen = (np.array(batches, np.int64)[:, None] * batch_size + np.arange(batch_size)).ravel()
    return Share(chosen[chosen < rows])


class LiveReader:
    """One Fetch call on a live table."""

    def __init__(self, settings: Settings, live: LiveTables, table: LiveTable) -> None:
        self._settings = settings
        self._live = live
        self._table = table

    async def wait_for(self, rows: int) -> bool:
        """Waits for so many rows, or the end. False if the call should end and be made again.

        That is after a heartbeat's time, since proxies cut a silent call, and when draining.
        """
        table, idle = self._table, self._settings.live_idle_seconds
        until = time.monotonic() + self._settings.heartbeat_seconds
        while not table.reaches(rows):
            if self._live.draining or (left := until - time.monotonic()) <= 0:
                return False
            await table.wait(rows, min(left, table.written_at + idle - time.time()))
            if not table.reaches(rows) and time.time() - table.written_at >= idle:
                raise Unavailable(
                    f"Nobody has written to the live table {table.terms['name']!r} for {idle:g} s "
                    f"(--live-idle-seconds), and it is not sealed. Its {table.num_rows:,} rows "
                    "stay. Start its writers again, or end it with `calibfeed seal`."
                )
        return True

    async def blocks(
        self, share: Share, batch_size: int, extras: Collection[str], sizes: Sizes
    ) -> AsyncIterator[Block | list[memoryview]]:
        """A share's blocks. Only about one message's rows are held at a time.

        Whole batches of only ids that fit into a message come as their rows, which saves a copy.
        """
        table = self._table
        row_bytes = table.size // max(table.num_rows, 1) + 1
        at_once = max(1, sizes.most // row_bytes // batch_size) * batch_size
        vocab_size = table.terms["model"]["vocab_size"]
        columns = columns_read(extras)
        only_ids = not (extras or table.media_model or table.terms["recipe"]["loss_mask"])
        direct = only_ids and batch_size * row_bytes <= sizes.most
        for start in range(0, len(share.rows), at_once):
            part = share.part(start, start + at_once)
            ids = await self._live.rows.id_rows(table, part.rows) if direct else None
            if ids and sum(map(len, ids)) * ids[0].itemsize + ROW_BYTES * len(ids) <= sizes.most:
                yield ids
                continue
            async with self._live.rows.taking(table, part.rows, columns) as (rows, places):
                own, sent = Share(places, part.repeats), 0
                for block in rows.guarded(gather(rows, own, batch_size, extras, vocab_size, sizes)):
                    numbers = part.rows[sent : (sent := sent + block.rows)]
                    yield _numbered(block, numbers)


def _numbered(block: Block, rows: Indexes) -> Block:
    """Gives rows their numbers in the table, in the place of those in their part."""
    if "row_id" not in block.tensors:
        return block
    return replace(block, tensors=block.tensors | {"row_id": Tensor.of_scalars(rows)})
