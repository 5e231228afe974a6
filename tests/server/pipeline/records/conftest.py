import pytest

from calibfeed_server.pipeline.stages.rendering import Render
from harness.plain_chats import TEMPLATE
from harness.tables import build, mapper_of, recipe_and_inputs, wrap
from harness.templates import byte_reference


@pytest.fixture(scope="module")
def tokenizer():
    return wrap(byte_reference())


@pytest.fixture
def rows(tokenizer):
    def rows(*records, **source):
        return build(list(records), tokenizer, chat_template=TEMPLATE, source=source).rows

    return rows


@pytest.fixture
def origin(tokenizer):
    def origin(record, **source):
        recipe, inputs = recipe_and_inputs([([record], source)], chat_template=TEMPLATE)
        [context] = mapper_of(recipe, inputs, tokenizer).contexts
        return Render(context).apply(next(inputs[0].stream.records)).origin

    return origin
