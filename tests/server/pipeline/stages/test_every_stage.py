"""What holds for each member of the table of stages, and of each compat's."""

import copy
import pickle
import random

import pytest

from calibfeed.contract.recipe import COMPATS
from calibfeed_server.compat.table import RULES
from calibfeed_server.pipeline.items import Dropped
from calibfeed_server.pipeline.mapping import through
from calibfeed_server.pipeline.stages.base import MapStage
from calibfeed_server.pipeline.stages.table import STAGES
from harness.tables import WORD_TEMPLATE, mapper_of, recipe_and_inputs, turns, word_tokenizer, words

RECIPES = [
    ({}, {"dedupe": True, "min_len": 2, "max_token_share": 0.6}),
    ({"filters": ["text>w3"]}, {}),
    ({}, {"fit": "window"}),
    ({}, {"fit": "pack"}),
    ({}, {"fit": "pack_whole"}),
    *(({"concat": concat}, {"compat": name}) for name in COMPATS for concat in (False, True)),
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
    kinds = inputs[0].rules.stages(STAGES, context.source)
    return [kind(context) for kind in kinds], list(inputs[0].stream.records)


@pytest.fixture(params=RECIPES, ids=str)
def steps(request):
    """Each stage, made afresh, with the items that come to it."""
    stages, items = stages_and_records(*request.param)
    found = []
    for stage, fresh in zip(stages, stages_and_records(*request.param)[0], strict=True):
        found.append((fresh, copy.deepcopy(items)))
        items = list(through([stage], items))
    return found


def test_every_compat_has_rules():
    assert set(RULES) == {None, *COMPATS}


def test_the_map_comes_before_the_fold(steps):
    mapped = [isinstance(stage, MapStage) for stage, _ in steps]
    assert mapped == sorted(mapped, reverse=True)


def test_a_stage_passes_on_what_was_dropped_before_it_and_in_order(steps):
    for stage, items in steps:
        marks = [Dropped("mark", length=number) for number in range(len(items))]
        mixed = [each for pair in zip(marks, items, strict=True) for each in pair]
        passed = [each for each in stage(iter(mixed)) if getattr(each, "reason", "") == "mark"]
        assert passed == marks, stage


def test_a_map_stage_gives_each_item_the_same_in_any_chunk_and_order(steps):
    """Results are compared as pickles, which is also how they could leave a worker."""

    def plain(item):
        return repr(pickle.loads(pickle.dumps(item)))

    for stage, items in steps:
        if isinstance(stage, MapStage):
            together = list(map(plain, stage(iter(copy.deepcopy(items)))))
            alone = [plain(result) for item in reversed(items) for result in stage(iter([item]))]
            assert len(together) == len(items) and together == alone[::-1], stage
