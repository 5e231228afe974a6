"""The stages that drop a record for what it holds."""

import numpy as np

from calibfeed_server.pipeline.items import Dropped, Ids
from calibfeed_server.pipeline.records.hashing import sample_digests
from calibfeed_server.pipeline.samples import Samples
from calibfeed_server.pipeline.stages.base import ArrayStage, FoldStage


class Exclude(ArrayStage):
    """Drops the records of the tables in `exclude`, and those with the same content."""

    def apply(self, samples: Samples) -> Samples:
        if not (excluded := self.context.excluded):
            return samples
        held = samples.live & excluded.holds(samples.facts["hashes"])
        # Their lengths say nothing of why a table has too few rows.
        lengths = samples.facts["encoded"] * ~held
        return samples.having(encoded=lengths).drop(held, Dropped("excluded"))


class FilterRows(ArrayStage):
    """Applies `min_len` and `max_token_share`."""

    def apply(self, samples: Samples) -> Samples:
        recipe = self.context.recipe
        if recipe.min_len:
            samples = samples.drop(samples.sizes < recipe.min_len, Dropped("too_short"))
        if recipe.max_token_share:
            shares = np.array(list(map(largest_share, samples.each())))
            samples = samples.drop(shares > recipe.max_token_share, Dropped("repetitive"))
        return samples


def largest_share(ids: Ids) -> float:
    """The share of a row's tokens that its most frequent id has."""
    return float(np.unique(ids, return_counts=True)[1].max() / len(ids)) if len(ids) else 0


class Digest(ArrayStage):
    """With `dedupe`, hashes each sample, so that the fold has only to compare."""

    def apply(self, samples: Samples) -> Samples:
        if not self.context.recipe.dedupe:
            return samples
        return samples.having(digest=sample_digests(samples))


class Dedupe(FoldStage):
    """With `dedupe`, drops a sample that equals an earlier one of any source."""

    def apply(self, samples: Samples) -> Samples:
        if not self.context.recipe.dedupe:
            return samples
        seen, live = self.context.seen, np.flatnonzero(samples.live)
        digests = samples.facts["digest"][live].tolist()
        firsts = dict(zip(reversed(digests), reversed(live.tolist()), strict=True))
        known = np.ones(len(samples), bool)
        known[[place for digest, place in firsts.items() if digest not in seen]] = False
        return samples.drop(known, Dropped("duplicate"))

    def remember(self, samples: Samples) -> None:
        if self.context.recipe.dedupe:
            self.context.seen.update(samples.facts["digest"][samples.live].tolist())
