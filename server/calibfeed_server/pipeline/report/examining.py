"""What the findings need to know of each sample's tokens. It is pure, so the map works it out."""

import functools

import numpy as np

from calibfeed.contract.recipe import Recipe
from calibfeed_server.pipeline.items import Ids
from calibfeed_server.pipeline.records.hashing import sample_checksums
from calibfeed_server.pipeline.samples import Samples
from calibfeed_server.pipeline.tokenizer.loaded import Tokenizer
from calibfeed_server.store.row_blocks import Counts, Lists

# Shares are judged on the first so many kept records of each source, which bounds time and memory.
EXAMINED = 10_000


class Examiner:
    def __init__(self, recipe: Recipe, tokenizer: Tokenizer) -> None:
        self._recipe, self._tokenizer = recipe, tokenizer
        reference = tokenizer.reference
        self.chat_model = bool(reference.chat_template)
        self._unknown = reference.unk_token_id
        # GPT-2 and its heirs never lack a token, and lend this name to their EOS.
        self._lent = self._unknown in (None, reference.eos_token_id, reference.bos_token_id)

    def examine(self, samples: Samples) -> Samples:
        """The samples with the facts that are for the findings."""
        facts, sizes = samples.facts, samples.sizes
        said = np.zeros((len(samples), 4), np.int64)
        traits = samples.about[samples.live].tolist()
        numbers = {own: number for number, own in enumerate(dict.fromkeys(traits))}
        origins = [own.origin for own in numbers]
        table = np.array([(o.placeholders, o.preamble, o.markup, o.plain) for o in origins])
        said[samples.live] = table.reshape(-1, 4)[list(map(numbers.__getitem__, traits))]
        placeholders, preamble, markup, plain = said.T
        kept = sizes / np.maximum(facts["length"], 1)
        unknown = placeholders * kept
        if not self._lent:
            flags = samples.flat(samples.ids) == self._unknown
            unknown = np.maximum(_counts(Lists(flags, sizes)), unknown)
        if self.chat_model and plain.any():
            # Text with markers inside it was rendered before it came here.
            markers, starts = self._markers_in(samples.ids), facts["start"]
            before_end = markers.searchsorted(starts + sizes - 1)
            plain = plain * (before_end <= markers.searchsorted(starts + facts["head"]))
        preamble = preamble * (kept if self._recipe.fit == "window" else 1)
        return samples.having(
            examined=True,
            checksum=sample_checksums(samples),
            unknown=unknown,
            boilerplate=np.minimum(sizes, preamble + markup * kept),
            plain=plain,
        )

    def _markers_in(self, ids: Ids) -> Counts:
        """The places of the added tokens. Their ids lie close together, as a rule."""
        if not len(markers := self._markers):
            return np.empty(0, np.int64)
        near = np.flatnonzero((ids >= markers[0]) & (ids <= markers[-1]))
        places: Counts = near[markers[markers.searchsorted(ids[near])] == ids[near]]
        return places

    @functools.cached_property
    def _markers(self) -> Ids:
        return np.array(sorted(self._tokenizer.markers.keys() - {self._unknown}), np.int32)


def _counts(flags: Lists) -> Counts:
    """How many flags are set in each list."""
    return np.diff(np.flatnonzero(flags.values).searchsorted(np.cumsum(flags.lengths)), prepend=0)
