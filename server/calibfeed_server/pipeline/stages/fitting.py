"""The stages that fit samples to `seq_len`, or make them ready to be joined."""

import numpy as np

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.plurals import counted
from calibfeed_server.pipeline.items import Dropped
from calibfeed_server.pipeline.samples import Samples
from calibfeed_server.pipeline.stages.base import ArrayStage, Context
from calibfeed_server.runtime.permutation import derive
from calibfeed_server.store.row_blocks import Counts, Lists, gathered


class Cut(ArrayStage):
    """Cuts a long sample and drops a short one, as far as `fit` says so."""

    def apply(self, samples: Samples) -> Samples:
        recipe, fit, facts = self.context.recipe, self.context.fit, samples.facts
        spare = facts["size"] - recipe.seq_len
        if fit in ("full", "window"):
            samples = samples.drop(spare < 0, Dropped("too_short"))
        if fit == "pack" or not (long := samples.live & (spare > 0)).any():
            return samples
        if fit == "pack_whole":
            return samples.drop(long, Dropped("too_long"))
        special = facts["head"] + facts["tail"]
        for count in set(special[long & (special >= recipe.seq_len)].tolist()):
            error = no_room(recipe.seq_len, count)
            samples = samples.drop(long & (special == count), Dropped("failed", error=error))
        long &= samples.live
        first = np.zeros(len(samples), np.int64)
        for at in np.flatnonzero(long).tolist() if fit == "window" else ():
            key = derive(recipe.seed, "window", int(facts["file"][at]), int(facts["index"][at]))
            first[at] = key % (int(spare[at]) + 1)
        samples = _shortened(samples, first, spare * long)
        if samples.mask is None:
            return samples
        selected = np.zeros(len(samples), bool)
        starts = samples.facts["start"][samples.live]
        selected[samples.live] = np.maximum.reduceat(samples.mask, starts)
        return samples.drop(long & ~selected, Dropped("no_assistant_tokens"))


def _shortened(samples: Samples, first: Counts, lost: Counts) -> Samples:
    """Takes `lost` tokens from inside the special ones: the `first` so many, and the last ones."""
    facts, sizes, cut = samples.facts, samples.sizes, lost > 0
    start, head, tail = facts["start"], facts["head"] * cut, facts["tail"] * cut
    starts = np.stack([start, start + head + first, start + sizes - tail], 1).ravel()
    lengths = np.stack([head, sizes - lost - head - tail, tail], 1).ravel()
    ids = Lists(gathered(samples.ids, starts, lengths), sizes - lost)
    mask = None if samples.mask is None else gathered(samples.mask, starts, lengths)
    restarts = {
        at: tuple(
            int(place - first[at])
            for place in samples.about[at].restarts
            if head[at] < place - first[at] < ids.lengths[at]
        )
        for at in np.flatnonzero(cut & facts["has_restarts"]).tolist()
    }
    return samples.with_tokens(ids, mask).with_restarts(restarts)


def no_room(seq_len: int, special: int) -> InvalidRequest:
    return InvalidRequest(
        f"seq_len={seq_len} leaves no room beside the {counted(special, 'special token')} "
        "that the tokenizer adds. Raise it."
    )


class EndInEos(ArrayStage):
    """With `fit="pack"`, takes the special tokens off each sample, and ends it in one EOS."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._eos = _end_token(context) if context.fit == "pack" else None

    def apply(self, samples: Samples) -> Samples:
        if self._eos is None:
            return samples
        samples = unframed(samples)
        starts, whole, live = samples.facts["start"], samples.sizes, samples.live
        sizes, ending = whole.copy(), np.flatnonzero(whole)
        while len(ending := ending[samples.ids[starts[ending] + sizes[ending] - 1] == self._eos]):
            sizes[ending] -= 1
            ending = ending[sizes[ending] > 0]
        ends = np.cumsum(sizes)[live]
        ids = np.insert(gathered(samples.ids, starts, sizes), ends, self._eos)
        mask = samples.mask
        if mask is not None:  # An EOS that we add is not the assistant's.
            own, had_one = np.zeros(len(samples), np.uint8), sizes < whole
            own[had_one] = mask[(starts + sizes)[had_one]]
            mask = np.insert(gathered(mask, starts, sizes), ends, own[live])
        return samples.with_tokens(Lists(ids, sizes + live), mask, length=sizes + live)


def _end_token(context: Context) -> int:
    tokenizer = context.tokenizer
    eos = tokenizer.reference.eos_token_id
    if eos is None and not len(tokenizer.suffix):
        raise InvalidRequest(
            "fit='pack' ends each record in EOS, and the tokenizer has none. Use 'pack_whole'."
        )
    return int(tokenizer.suffix[-1] if eos is None else eos)


def unframed(samples: Samples) -> Samples:
    """The samples without the special tokens around them."""
    facts = samples.facts
    special = facts["head"] + facts["tail"]
    return samples.having(
        start=facts["start"] + facts["head"],
        size=facts["size"] - special,
        length=facts["length"] - special,
        head=0,
        tail=0,
    )
