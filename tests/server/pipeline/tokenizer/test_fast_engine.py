import contextlib
import random
import re

import numpy as np
import pytest

from calibfeed_server.pipeline import plan
from calibfeed_server.pipeline.tokenizer import agreement
from calibfeed_server.pipeline.tokenizer.encoder import TextEncoder
from calibfeed_server.pipeline.tokenizer.fast_engine import (
    GROUP_CHARACTERS,
    FastEngine,
    Mismatch,
    load_fast_engine,
)
from calibfeed_server.pipeline.tokenizer.loaded import Tokenizer
from calibfeed_server.runtime.settings import Settings
from harness.models import GPT2, ON_OLDEST_TRANSFORMERS, SMOL, reference
from harness.tables import build, loaded, wrap
from harness.templates import byte_reference


class Faulty:
    """Stands for a release of fastokens with a fault: it adds a token to texts with a trigger."""

    def __init__(self, trigger):
        self.trigger = trigger
        self.reference = byte_reference()

    def encode_batch_flat(self, texts):
        rows = self.reference(texts, add_special_tokens=False)["input_ids"]
        rows = [row + [0] * (self.trigger in text) for row, text in zip(rows, texts, strict=True)]
        ends = np.cumsum([0, *map(len, rows)], dtype="<u8")
        return np.concatenate(rows).astype("<u4").tobytes(), ends.tobytes()


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_ordinary_text_is_encoded_by_fastokens_with_the_ids_of_transformers(name):
    texts = ["a  1", "It's 12345 o'clock.\r\n\r\n  你好 <|endoftext|>", "word " * 3000]
    table = build(texts, name, seq_len=4096)
    assert (table.rows, table.engine) == (reference(name)(texts)["input_ids"], "fastokens")


@pytest.mark.skipif(ON_OLDEST_TRANSFORMERS, reason="it gives SmolLM2 rules that fastokens takes")
def test_a_byte_that_fastokens_refuses_falls_back_for_its_text_alone():
    texts = ["a\x04b", "a  1", "c", "d"]
    table = build(texts, SMOL)
    assert table.rows == reference(SMOL)(texts)["input_ids"]
    assert table.engine == "fastokens+transformers"


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_random_characters_get_the_ids_of_transformers(monkeypatch, name):
    monkeypatch.setattr(plan, "CHUNK_RECORDS", 8)
    rng = random.Random(0)
    ranges = [(32, 127)] * 12 + [(9, 14), (32, 33), (128, 0x3000), (0x10000, 0x1FFFF)]
    texts = [
        "x" + "".join(chr(rng.randrange(*rng.choice(ranges))) for _ in range(30))
        for _ in range(400)
    ]
    table = build(texts, name)
    assert table.rows == reference(name)(texts)["input_ids"]
    assert "fastokens" in table.engine


@pytest.mark.parametrize(
    "texts",
    [["a FAULT", "b", "c"], ["a", "b" * 9000 + "FAULT", "c"], ["aaa", "ß", "cc"]],
    ids=["in a row", "in a long row", "on a rare character in an unchecked row"],
)
def test_an_engine_that_disagrees_during_a_build_is_not_believed(texts):
    tokenizer = wrap(byte_reference())
    tokenizer.fast = FastEngine(Faulty("ß" if "ß" in texts else "FAULT"), tokenizer.encode)
    table = build(texts, tokenizer, seq_len=10_000)
    assert (table.rows, table.engine) == (byte_reference()(texts)["input_ids"], "transformers")
    assert build(["sound"], tokenizer).engine == "fastokens"


def test_each_group_of_a_large_chunk_is_checked():
    sound = ["a" * 1024] * (GROUP_CHARACTERS // 1024)
    fast = FastEngine(Faulty("FAULT"), wrap(byte_reference()).encode)
    with pytest.raises(Mismatch):
        fast.encode([*sound, "a FAULT", *sound])


def test_transformers_gets_a_large_chunk_a_group_at_a_time(monkeypatch):
    tokenizer, sizes = wrap(byte_reference()), []
    encode, texts = tokenizer.encode, ["a" * (GROUP_CHARACTERS // 2)] * 2 + ["b", "c"]
    monkeypatch.setattr(tokenizer, "encode", lambda some: sizes.append(len(some)) or encode(some))
    rows = TextEncoder(tokenizer).encode_by_reference(texts)
    assert (sizes, list(map(len, rows))) == ([2, 2], list(map(len, texts)))


def checked_by_words(engine):
    """The engine with its checks, and the list of all texts that transformers is then given."""
    asked, encode = [], wrap(byte_reference()).encode
    fast = FastEngine(engine, lambda texts: asked.extend(texts) or encode(texts), by_words=True)
    asked.clear()
    return fast, asked


def test_transformers_sees_a_word_or_a_character_only_once():
    fast, asked = checked_by_words(Faulty("FAULT"))
    fast.encode(["So the café,\n  the bar "])
    asked.clear()
    [row] = fast.encode(["So the bar café,\n  the nééw"])
    assert row.tolist() == byte_reference().encode("So the bar café,\n  the nééw")[1:]
    assert "".join(asked) == " nééw"


@pytest.mark.parametrize("trigger", ["two", "one two"], ids=["in a word", "across words"])
@pytest.mark.parametrize("before", [[], ["So one"], ["So two one"], ["So one two"]])
def test_a_fault_is_found_whatever_was_checked_before(trigger, before):
    fast, _ = checked_by_words(Faulty(trigger))
    with contextlib.suppress(Mismatch):
        fast.encode(before)
    with pytest.raises(Mismatch):
        fast.encode(["So one two"])


def test_a_doubtful_character_is_tried_once_and_stays_doubtful():
    fast, asked = checked_by_words(Faulty("ß"))
    assert fast.encode(["é", "ß"]) == [None, None]
    asked.clear()
    assert (fast.encode(["a", "ß"]), asked) == ([None, None], [])
    assert fast.encode(["é"])[0] is not None


def test_the_memory_of_words_is_bounded(monkeypatch):
    monkeypatch.setattr(agreement, "MOST_WORDS", 5)
    fast, asked = checked_by_words(Faulty("FAULT"))
    for text in ("a b c", "d e f", "a b c"):
        fast.encode([text])
    assert "".join(asked).count("b") == 2


def test_a_text_is_the_sum_of_its_words():
    rng = random.Random(0)
    for _ in range(2000):
        text = "".join(rng.choices("ab.  \n\t\xa0", k=rng.randrange(12)))
        assert agreement.words_of(text) == [w for w in re.split(r"(?<=\S)(?= )", text) if w]


def test_an_engine_that_disagrees_on_the_probes_is_never_used():
    definition = byte_reference().backend_tokenizer.to_str()
    assert load_fast_engine(definition, wrap(byte_reference()).encode) is not None
    assert load_fast_engine(definition, loaded(GPT2).encode) is None
    assert load_fast_engine("{}", loaded(GPT2).encode) is None


def test_the_operator_can_force_the_reference_and_gets_the_same_bytes():
    fast = build(["a b"], wrap(byte_reference()))
    forced = build(["a b"], Tokenizer(byte_reference(), Settings(engine="reference")))
    assert (fast.engine, forced.engine, fast.files) == ("fastokens", "transformers", forced.files)


@pytest.mark.slow
@pytest.mark.parametrize("file", ["prose/wikitext2_test.raw", "code/mbpp.jsonl"])
def test_a_text_too_long_to_be_checked_whole_has_the_ids_of_transformers(data_dir, file):
    text = (data_dir / file).read_text(encoding="utf-8")
    table = build([text], SMOL, seq_len=2**20)
    assert (table.rows, table.engine) == (reference(SMOL)([text])["input_ids"], "fastokens")


@pytest.mark.parametrize("odd", [0, 15, 16, 39])
def test_one_doubtful_character_among_many_new_ones_is_the_only_one(odd):
    characters = [chr(0x4E00 + number) for number in range(40)]
    fast, _ = checked_by_words(Faulty(characters[odd]))
    found = fast.agreement.doubtful_characters(characters)
    assert found == {characters[odd]: agreement.Verdict.DIFFERENT}
