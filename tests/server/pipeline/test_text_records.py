"""Records of nothing but text give the same table by their short cut as through the stages."""

import json
import random

import pytest

from calibfeed.errors import InvalidRequest
from calibfeed.recipe import FITS
from calibfeed_server.pipeline import mapping, plan
from calibfeed_server.pipeline.stages.rendering import Render
from calibfeed_server.pipeline.tokenizer.encoder import TextEncoder
from harness.built_here import built
from harness.models import GPT2, SMOL
from harness.sources import Bench
from harness.tables import BOS, build, loaded, word_ids, word_tokenizer, words

TOKENIZERS = {
    "framed": lambda: word_tokenizer(bos=True, eos=True),
    "bare": word_tokenizer,
    "chat model": lambda: SMOL,
    "fastokens": lambda: GPT2,
}
USUAL = ["", " \n", "é 你好", "a <unk> b <unk>", "x > y < z", "a\x04b", "a \ufdd0image\ufdd0 b"]
UNUSUAL = [
    *("<s> w1", "<s>", "a \ud800", '{"format": "text"}', '{"a": 1}', None, 7, ["w1"], {}),
    {"text": "w1", "answer": "w2 w3"},
    {"text": ["w1"]},
    {"Text": "w1"},
]


def records(odd):
    rng = random.Random(0)
    values = [words(rng.randrange(1, 20), rng.randrange(3)) for _ in range(60)] + odd
    rng.shuffle(values)
    return [
        {"text": value} if isinstance(value, str) and rng.random() < 0.7 else value
        for value in values
    ]


def through_the_stages(*arguments, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mapping, "text_samples", lambda *_: None)
        return build(*arguments, **options)


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize("kind", TOKENIZERS)
def test_texts_skip_the_stages_and_give_their_table(monkeypatch, kind, fit):
    rows, tokenizer = records(USUAL), TOKENIZERS[kind]()
    options = {"fit": fit, "seq_len": 9, "dedupe": True}
    expected = through_the_stages(rows, tokenizer, **options)
    monkeypatch.delattr(Render, "_document")
    assert build(rows, tokenizer, **options) == expected


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_lines_of_a_file_skip_the_stages_and_give_their_table(monkeypatch, tmp_path, shuffle):
    rng, texts = random.Random(0), [*USUAL, 'a "quote"\\', "😀\u2028", *map(words, range(1, 30))]
    lines = [json.dumps({"text": text}, ensure_ascii=rng.random() < 0.5) for text in texts * 2]
    file = {"a.jsonl": "".join(line + rng.choice(["\n", "\r\n"]) for line in lines).encode()}
    options = {"tokenizer": loaded(SMOL), "fit": "pack", "seq_len": 9, "shuffle": shuffle}
    with monkeypatch.context() as patch:
        patch.setattr(mapping, "text_samples", lambda *_: None)
        expected = built(Bench(tmp_path), file, None, **options)
    monkeypatch.delattr(Render, "_document")
    assert built(Bench(tmp_path), file, None, **options) == expected


@pytest.mark.parametrize("masked", [None, "assistant"])
@pytest.mark.parametrize("kind", TOKENIZERS)
def test_unusual_records_among_texts_are_read_as_ever(monkeypatch, kind, masked):
    monkeypatch.setattr(plan, "CHUNK_RECORDS", 3)
    rows, tokenizer = records(USUAL + UNUSUAL), TOKENIZERS[kind]()
    options = {"on_bad_row": "skip", "loss_mask": masked}
    assert build(rows, tokenizer, **options) == through_the_stages(rows, tokenizer, **options)


def test_a_text_with_its_own_bos_is_encoded_once(monkeypatch):
    asked, real = [], TextEncoder.encode_fast
    monkeypatch.setattr(
        TextEncoder, "encode_fast", lambda own, texts: asked.extend(texts) or real(own, texts)
    )
    assert build(["<s> w1"], word_tokenizer(bos=True)).rows == [[BOS, *word_ids(1, 1)]]
    assert asked == ["<s> w1"]


def test_a_fault_among_texts_is_that_record_s():
    with pytest.raises(InvalidRequest, match=r"line 2: .*lone surrogate"):
        build(["a", "b \ud800", "c"], GPT2)
