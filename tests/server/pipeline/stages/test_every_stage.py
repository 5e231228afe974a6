"""What holds for each member of the table of stages, and of each compat's."""

import copy
import pickle
import random

import numpy as np
import pytest

from calibfeed.contract.recipe import COMPATS
from calibfeed_server.compat.table import RULES
from calibfeed_server.pipeline.build import as_read
from calibfeed_server.pipeline.items import Dropped
from calibfeed_server.pipeline.samples import Samples
from calibfeed_server.pipeline.stages.base import ArrayStage, FoldStage, MapStage
from calibfeed_server.pipeline.stages.packing import Pack
from calibfeed_server.pipeline.stages.table import usual_stages
from harness.tables import WORD_TEMPLATE, mapper_of, recipe_and_inputs, turns, word_tokenizer, words

RECIPES = [
    ({}, {"dedupe": True, "min_len": 2, "max_token_share": 0.6}),
    ({"filters": ["text>w3"]}, {}),
    ({}, {"fit": "window"}),
    ({}, {"fit": "pack"}),
    ({}, {"fit": "pack_whole"}),
    ({"text": "text", "text_pair": "text", "target": "text"}, {}),
    ({"join": " "}, {"fit": "window"}),
    ({"join": " "}, {"compat": "gptq", "num_samples": 4}),
    *(({"concat": concat}, {"compat": "auto-round"}) for concat in (False, True)),
]


def values():
    rng = random.Random(0)
    texts = [words(rng.randrange(14), rng.randrange(9)) for _ in range(60)]
    forms = [str, lambda text: {"messages": turns(text, "w1")}, lambda text: {"topic": text}]
    return [7, "w1 w1 w1", *(rng.choice(forms)(text) for text in texts)]


def stages_and_records(source, options):
    recipe, inputs = recipe_and_inputs([(values(), source)], seq_len=8, **options)
    tokenizer = word_tokenizer(bos=True, template=WORD_TEMPLATE)
    (context,) = mapper_of(recipe, inputs, tokenizer).contexts
    kinds = inputs[0].rules.stages(usual_stages(context.source, context.fit), context.source)
    return [kind(context) for kind in kinds], list(as_read(inputs[0], context).stream.records)


def gathered(items):
    return Samples.of(items, masked=False, apart=False)


def plain(items):
    """What became of each record. It goes through a pickle, as it may to leave a worker."""
    if not isinstance(items := pickle.loads(pickle.dumps(items)), Samples):
        return list(map(repr, items))
    facts = items.having(start=0, size=items.sizes).facts
    return [
        (repr(own), about.reason if isinstance(about, Dropped) else about.restarts, ids.tolist())
        for own, about, ids in zip(facts, items.about, items.each(), strict=True)
    ]


@pytest.fixture(params=RECIPES, ids=str)
def steps(request):
    """Each stage, made afresh, with what comes to it: a list of items, or their `Samples`."""
    stages, items = stages_and_records(*request.param)
    found = []
    for stage, fresh in zip(stages, stages_and_records(*request.param)[0], strict=True):
        if isinstance(items, list) and not isinstance(stage, MapStage):
            items = gathered(items)
        found.append((fresh, copy.deepcopy(items)))
        if not isinstance(stage, Pack):
            items = list(stage(iter(items))) if isinstance(items, list) else stage.apply(items)
    return found


def test_every_compat_has_rules():
    assert set(RULES) == {None, *COMPATS}


def test_the_kinds_of_stages_come_in_their_order_and_one_packs(steps):
    kinds = [MapStage, ArrayStage, FoldStage, Pack]
    found = [next(n for n, kind in enumerate(kinds) if isinstance(s, kind)) for s, _ in steps]
    assert found == sorted(found) and found.count(3) == 1


def test_a_stage_passes_on_what_was_dropped_before_it_and_in_order(steps):
    for stage, items in steps:
        marks = [Dropped("mark") for _ in range(len(items))]
        if isinstance(stage, MapStage):
            passed = stage(iter([each for pair in zip(marks, items, strict=True) for each in pair]))
        else:
            order = np.arange(2 * len(marks)).reshape(2, -1).T.ravel()
            mixed = Samples.joined([gathered(marks), items]).take(order)
            if isinstance(stage, Pack):
                passed = stage.packer().take(mixed, 1000)[0].dropped.about
            else:
                passed = stage.apply(mixed).about
        assert [each for each in passed if getattr(each, "reason", "") == "mark"] == marks, stage


def test_a_stage_of_the_map_gives_each_record_the_same_in_any_chunk_and_order(steps):
    for stage, items in steps:
        backwards = range(len(items))[::-1]
        if isinstance(stage, MapStage):
            together = plain(list(stage(iter(copy.deepcopy(items)))))
            alone = [plain(list(stage(iter([items[at]])))) for at in backwards]
        elif isinstance(stage, ArrayStage):
            together = plain(stage.apply(items))
            alone = [plain(stage.apply(items.take([at]))) for at in backwards]
        else:
            continue
        assert len(together) == len(items) and [[each] for each in together] == alone[::-1], stage


def test_a_stage_of_the_fold_remembers_only_what_was_taken(steps):
    for stage, items in steps:
        if isinstance(stage, FoldStage):
            whole = plain(stage.apply(items))
            stage.remember(stage.apply(items).take(slice(20)))
            assert plain(stage.apply(items.take(slice(20, None)))) == whole[20:], stage
