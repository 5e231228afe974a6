"""Gathers the pool, and marks the rows that are not chosen, so that the fold counts them."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from calibfeed.contract.errors import InvalidRequest, NotEnoughData
from calibfeed_server.pipeline import mixing
from calibfeed_server.pipeline.fold import Progress
from calibfeed_server.pipeline.items import Dropped, Ids
from calibfeed_server.pipeline.like import resemblance
from calibfeed_server.pipeline.report.tally import raise_if_fatal
from calibfeed_server.pipeline.row_stream import RowStream
from calibfeed_server.pipeline.samples import Fitted, Samples, Traits
from calibfeed_server.pipeline.stages.base import Context

# Other numbers give other tables.
POOL_FACTOR = 16
_SAMPLE_TOKENS = 1 << 22


@dataclass(frozen=True)
class Choice:
    contexts: list[Context]  # Each with the number of rows that its source now gives.
    steps: list[list[Fitted]]  # For each source, all that was read for the pool.
    report: dict[str, Any]
    findings: list[dict[str, str]]


class _Candidates:
    """The part of the pool that comes from one source."""

    def __init__(self, context: Context, stream: RowStream) -> None:
        self.steps: list[Fitted] = []  # The rows, and what was dropped between them.
        self.rows: list[Ids] = []
        self.read = 0
        self._recipe = context.recipe
        self._stream = stream

    def add_rows(self, count: int, tick: Callable[[], None]) -> bool:
        """Takes the source's next rows, and says whether it had so many."""
        wanted = len(self.rows) + count
        for step in self._stream.take(count):
            for dropped in step.dropped.about:
                raise_if_fatal(dropped, self._recipe)
            for traits in step.pieces.about:
                _refuse_media(traits)
            self.steps.append(step)
            self.rows += itertools.compress(step.ids.split(), step.usable)
            self.read += len(step.dropped) + int((~step.continued).sum())
            tick()
        return len(self.rows) == wanted

    def marked(self, chosen: Iterator[bool]) -> list[Fitted]:
        """The steps, without the rows that were not chosen. `chosen` has a flag for each row."""
        return [
            step.reject([usable and not next(chosen) for usable in step.usable], "not_chosen")
            for step in self.steps
        ]


def choose_like(
    like: Context,
    samples: Iterator[Samples],
    contexts: Sequence[Context],
    streams: Sequence[RowStream],
    progress: Progress,
) -> Choice:
    """Keeps half of the rows random, as a guard for all that the sample does not show."""
    count, sources = like.recipe.num_samples or 0, [context.source for context in contexts]
    sample, records, dropped = _count_sample(like, samples)
    parts = list(map(_Candidates, contexts, streams))
    _fill(parts, [source.weight or 1 for source in sources], POOL_FACTOR * count, progress)
    pool = [row for part in parts for row in part.rows]
    starts = itertools.accumulate((len(part.rows) for part in parts), initial=0)
    places = [range(start, stop) for start, stop in itertools.pairwise(starts)]

    def plain_table(rows: int) -> list[int]:
        shares = mixing.shares(sources, rows)
        return [row for own, share in zip(places, shares, strict=True) for row in own[:share]]

    def unseen(rows: Sequence[int]) -> float:
        seen = resemblance.count_tokens([pool[row] for row in rows], len(sample))
        return resemblance.unseen(sample, seen)

    random = plain_table(count // 2)
    chosen = resemblance.choose(pool, sample, random, count)
    flags = (number in chosen for number in itertools.count())
    counts = [len(chosen.intersection(own)) for own in places]
    counts[counts.index(max(counts))] += count - len(chosen)  # The fold reports any shortage.
    report = {
        "name": like.source.label,
        "sample_records": records,
        "sample_dropped": dropped,
        "sample_tokens": int(sample.sum()),
        "pool_rows": len(pool),
        "random_rows": len(random),
        "unseen_before": unseen(plain_table(count)),
        "unseen_after": unseen(list(chosen)),
    }
    return Choice(
        [dataclasses.replace(c, count=n) for c, n in zip(contexts, counts, strict=True)],
        [part.marked(flags) for part in parts],
        report,
        [_small_pool(len(pool), count)] if len(pool) < POOL_FACTOR * count else [],
    )


def _small_pool(rows: int, count: int) -> dict[str, str]:
    return {
        "kind": "small_pool",
        "message": f"like= wants a pool of {POOL_FACTOR * count:,} rows, and has only {rows:,}.",
        "remedy": "Add sources or lower num_samples, so that there is more to choose from.",
    }


def _count_sample(
    like: Context, samples: Iterator[Samples]
) -> tuple[resemblance.Counts, int, dict[str, int]]:
    """How often the sample has each token id, how many records that took, and those dropped."""
    rows, tokens, dropped = [], 0, Counter[str]()
    records = (zip(chunk.about, chunk.each(), strict=True) for chunk in samples)
    for about, ids in itertools.chain.from_iterable(records):
        if isinstance(about, Dropped):
            raise_if_fatal(about, like.recipe)
            dropped[about.reason] += 1
            continue
        _refuse_media(about)
        rows.append(ids[: _SAMPLE_TOKENS - tokens])
        if (tokens := tokens + len(rows[-1])) == _SAMPLE_TOKENS:
            break
    if not rows:
        drops = ", ".join(f"{count:,} {reason}" for reason, count in dropped.most_common())
        raise NotEnoughData(
            f"like= names {like.source.label}, which has no record to resemble"
            + (f". These were dropped: {drops}." if drops else ".")
        )
    return resemblance.count_tokens(rows, like.tokenizer.vocab_size), len(rows), dict(dropped)


def _fill(parts: list[_Candidates], weights: list[float], size: int, progress: Progress) -> None:
    """Takes `size` rows by weight. If a source runs out, the others make up for it."""

    def tick() -> None:
        rows, read = sum(len(part.rows) for part in parts), sum(part.read for part in parts)
        progress(rows // POOL_FACTOR, read, 0)

    giving = dict(zip(parts, weights, strict=True))
    while giving and (lacking := size - sum(len(part.rows) for part in parts)):
        shares = mixing.apportion(lacking, list(giving.values()))
        for part, share in zip(list(giving), shares, strict=True):
            if not part.add_rows(share, tick):
                del giving[part]


def _refuse_media(traits: Traits) -> None:
    if traits.packed is not None:
        raise InvalidRequest(
            f"{traits.origin.where} holds an image or audio, and like= compares only text. Leave "
            "the option out."
        )
