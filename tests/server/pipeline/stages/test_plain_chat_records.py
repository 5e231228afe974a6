"""A record of nothing but plain turns gives the same table by its short cut as by its form."""

import random

import pytest

from calibfeed.errors import InvalidRequest
from calibfeed_server.pipeline.records.forms import turns as turns_form
from calibfeed_server.pipeline.records.reader import RecordReader
from harness.models import SMOL
from harness.tables import build, turns, word_tokenizer

SPEAKERS = ["system", "developer", "user", "human", "assistant", "gpt", "model", "observation"]
WORDS = ["w1 w2", " w3\n", "é 你好", "a <unk>", "<think>w4</think>w5", "", " "]
QA = turns("w1", "w2")
UNUSUAL_TURNS = [
    *({"role": role, "content": "w1"} for role in ("pretrain", "function_call", "User", "ann", 1)),
    *({"role": "user", "content": content} for content in (None, 7, [{"text": "w1"}], "\ud800")),
    {"role": ["user"], "content": "w1"},
    {"role": "user", "content": "w1", "name": "w2"},
    {"role": "user", "value": "w1"},
    {"from": "human", "value": "w1"},
    *(["user", "w1"], "w1", "ab", None, {}),
]
UNUSUAL = [
    *({"messages": [turn, *QA]} for turn in UNUSUAL_TURNS),
    *({"messages": [*QA, turn, *QA]} for turn in UNUSUAL_TURNS),
    *({"messages": value} for value in ([], None, "w1", QA[0], QA[:1], turns("w1", " "))),
    *({name: QA} for name in ("Messages", "text", "chosen", "input_ids")),
    *({"messages": QA, name: "w3"} for name in ("system", "id", "response")),
    QA,
]
SOURCES = [
    *({}, {"system_prompt": "w9"}, {"as_chat": True}, {"prompt_only": True}),
    *({"messages": "messages"}, {"text": "messages.0.content"}, {"tools": "tools"}),
]


def plain_records():
    rng = random.Random(0)
    for _ in range(60):
        keys = rng.choice([("role", "content"), ("from", "value")])
        said = [(rng.choice(SPEAKERS), rng.choice(WORDS)) for _ in range(rng.randrange(4))]
        listed = [dict(zip(keys, turn, strict=True)) for turn in (*said, ("gpt", "w6"))]
        yield {rng.choice(["messages", "conversations", "chat"]): listed}


def by_their_form(*arguments, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(turns_form, "read_plain", lambda record: None)
        return build(*arguments, **options)


@pytest.mark.parametrize("options", [{}, {"loss_mask": "assistant"}, {"compat": "auto-round"}])
def test_plain_chats_are_not_searched_for_a_form(monkeypatch, options):
    records = list(plain_records())
    options = options | {"seq_len": 16, "num_samples": 40 if "compat" in options else None}
    expected = by_their_form(records, SMOL, **options)
    monkeypatch.delattr(RecordReader, "words")
    assert build(records, SMOL, **options) == expected


@pytest.mark.parametrize("source", SOURCES, ids=lambda source: next(iter(source), "plain"))
@pytest.mark.parametrize("has_template", [True, False])
def test_other_records_and_options_are_read_as_ever(source, has_template):
    tokenizer = SMOL if has_template else word_tokenizer()
    records = [*plain_records(), *UNUSUAL, {"messages": QA, "tools": []}]

    def outcome(way):
        try:
            return way(records, tokenizer, source=source, on_bad_row="skip")
        except InvalidRequest as refusal:
            assert not has_template
            return str(refusal)

    assert outcome(build) == outcome(by_their_form)
