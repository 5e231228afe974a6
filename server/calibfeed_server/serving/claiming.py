"""A dynamic layout's claims, which go on across the seal of a live table."""

from dataclasses import replace

from calibfeed.contract.live import is_live_digest
from calibfeed.contract.plan import Plan, Position
from calibfeed_server.runtime import metrics
from calibfeed_server.serving.ledger.claims import Ask, Grant, Ledger, OtherTerms, Terms
from calibfeed_server.store.live.tables import LiveTables


def make_ask(
    plan: Plan,
    position: Position,
    count: int,
    token: str,
    id: str,
    digest: str,
    batches: int,
    *,
    growing: bool = False,
) -> Ask:
    """A request for `count` of a table's `batches`, which for a live one are those so far."""
    assert plan.job is not None
    total = 0 if is_live_digest(digest) else batches
    return Ask(
        job=plan.job,
        task=plan.task,
        epoch=position.epoch,
        dp_rank=plan.dp_rank,
        step=position.step,
        count=count,
        terms=Terms(id, digest, plan.dp_size, plan.batch_size, plan.order, total),
        token=token,
        available=batches,
        growing=growing,
    )


class Claiming:
    def __init__(self, ledger: Ledger, live: LiveTables) -> None:
        self._ledger = ledger
        self._live = live

    async def claim(self, ask: Ask) -> Grant:
        """A rank that opens a table after its seal joins those that opened it before."""
        try:
            grant = await self._ledger.claim(ask)
        except OtherTerms as refusal:
            ours, held = ask.terms, refusal.held
            as_held = replace(
                ours, dataset_id=held.dataset_id, digest=held.digest, batches=held.batches
            )
            crosses_seal = is_live_digest(ours.digest) != is_live_digest(held.digest)
            if not crosses_seal or as_held != held:
                raise
            if await self._table(ours) != await self._table(held):
                raise
            grant = await self._ledger.claim(replace(ask, terms=held))
        metrics.CLAIMS.inc(grant.new)
        return grant

    async def _table(self, terms: Terms) -> str:
        """The id of the table, or for a live one that is sealed, of what it has become."""
        if not is_live_digest(terms.digest):
            return terms.dataset_id
        table = await self._live.find(terms.dataset_id, fresh=False)
        if table and table.sealed_as:
            return table.sealed_as
        # A seal hands out the new table before it has removed the live one.
        return await self._live.sealed_as(terms.dataset_id) or terms.dataset_id
