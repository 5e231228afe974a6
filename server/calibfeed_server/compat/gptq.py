"""`compat="gptq"`: the windows that the GPTQ paper's code draws from WikiText and from C4."""

import dataclasses
import random
from collections.abc import Iterator, Sequence

import numpy as np

from calibfeed.contract.recipe import Recipe, Source
from calibfeed_server.compat.rules import Rules
from calibfeed_server.pipeline.items import Dropped, Sample
from calibfeed_server.pipeline.mapping import through
from calibfeed_server.pipeline.samples import Samples
from calibfeed_server.pipeline.stages.base import Context, MapStage, Stage
from calibfeed_server.pipeline.stages.joining import Unwrap, WindowPacker, Windows
from calibfeed_server.pipeline.stages.packing import Packer
from calibfeed_server.pipeline.stages.table import STAGES
from calibfeed_server.sources.records import Positions, Record, RecordStream, as_picks, parsed


class Gptq(Rules):
    def fit(self, recipe: Recipe, source: Source) -> str:
        return "window"

    def records(self, stream: RecordStream, context: Context) -> RecordStream:
        picks = as_picks(_drawn(stream, context))
        return dataclasses.replace(stream, picks=picks, sampling="the GPTQ paper's draws")

    def stages(self, usual: Sequence[type[Stage]], source: Source) -> Sequence[type[Stage]]:
        if source.join is not None:
            return [_PapersWindows if stage is Windows else stage for stage in usual]
        return [Unwrap, *(stage for stage in usual if not issubclass(stage, MapStage))]


class _PapersWindows(Windows):
    """As for WikiText: rows start anywhere in the text, may overlap, and gain no special token."""

    def packer(self) -> Packer:
        return WindowPacker(self, np.empty(0, np.int32), np.empty(0, np.int32))

    def body(self, sample: Samples) -> Samples:
        return sample

    def starts(self, tokens: int, width: int) -> Iterator[int]:
        rng = random.Random(self.context.recipe.seed)
        while tokens > width:
            yield rng.randint(0, tokens - width - 1)


def _drawn(stream: RecordStream, context: Context) -> Iterator[Record]:
    """As for C4: draws records until one is longer than a row, and then a start in it.

    Each draw depends on the last one's tokens, so all are made here, in the plan. They end only
    when every record has been found too short.
    """
    rng, width = random.Random(context.recipe.seed), context.recipe.seq_len
    stages = [kind(context) for kind in STAGES if issubclass(kind, MapStage)]
    useless: set[int] = set()
    position = 0

    def draws(total: int) -> Iterator[Positions]:
        nonlocal position
        while len(useless) < total:
            if (position := rng.randint(0, total - 1)) not in useless:
                yield np.array([position])

    for record in parsed(stream.at_positions(draws)):
        item = next(through(stages, [record]))
        if isinstance(item, Sample) and item.length <= width:
            item = Dropped("too_short", length=item.length)
        if isinstance(item, Dropped):
            useless.add(position)
        else:
            start = rng.randint(0, item.length - width - 1)
            item = dataclasses.replace(item, ids=item.ids[start : start + width], head=0, tail=0)
        yield dataclasses.replace(record, value=item)
