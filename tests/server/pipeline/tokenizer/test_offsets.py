"""Masks that are placed by the tokens' spellings are those of transformers' own offsets."""

import json
import random

import pytest
from tokenizers import (
    AddedToken,
    Tokenizer,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import PreTrainedTokenizerFast

from harness.tables import build, turns, wrap

BITS = [
    "a",
    "the",
    " the",
    " ",
    "  ",
    "\n",
    ".",
    "12",
    "é",
    "e\u0301",
    "你好",
    "🙂",
    "\xa0",
    "Ġ",
    "▁",
]
BITS += ["<end>", " <greedy> ", "好好", "ß"]
TAGGED = (
    "{% for m in messages %}Q{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
    "{% endgeneration %}{% else %}{{ m.content }}{% endif %}{% endfor %}"
)


def some_text(rng, most=5):
    return "".join(rng.choices(BITS, k=rng.randint(1, most)))


def trained(*, normalizer=None, splitter=None, post=None, tokens=(), **model):
    """A small BPE. Its text lacks "ß" and "🙂", so they have no token of their own."""
    backend = Tokenizer(models.BPE(**model))
    backend.normalizer, backend.pre_tokenizer, backend.post_processor = normalizer, splitter, post
    alphabet = pre_tokenizers.ByteLevel.alphabet() if not model else map(chr, range(32, 127))
    trainer = trainers.BpeTrainer(
        vocab_size=300, initial_alphabet=list(alphabet), show_progress=False
    )
    rng = random.Random(0)
    texts = [some_text(rng, 9).replace("ß", "").replace("🙂", "") for _ in range(200)]
    backend.train_from_iterator(texts, trainer)
    learned = json.loads(backend.to_str())["model"]
    vocabulary = {token: index for index, token in enumerate([*learned["vocab"], *tokens])}
    backend.model = models.BPE(vocabulary, list(map(tuple, learned["merges"])), **model)
    backend.add_special_tokens(["<end>", AddedToken("<greedy>", lstrip=True, rstrip=True)])
    backend.add_tokens([AddedToken("好好", normalized=False)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")


def byte_level(prefix=False, **more):
    return trained(splitter=pre_tokenizers.ByteLevel(add_prefix_space=prefix), **more)


def sentencepiece(**more):
    tokens = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    return trained(tokens=tokens, unk_token="<unk>", fuse_unk=True, byte_fallback=True, **more)


# Each kind, with whether fastokens must serve some of its masks.
KINDS = {
    "byte-level": (byte_level, True),
    "trimmed offsets": (lambda: byte_level(post=processors.ByteLevel(trim_offsets=True)), True),
    "NFC": (lambda: byte_level(normalizer=normalizers.NFC()), True),
    "lower case": (lambda: byte_level(normalizer=normalizers.Lowercase()), False),
    "a space in front": (lambda: byte_level(prefix=True), False),
    "Gemma's": (lambda: sentencepiece(normalizer=normalizers.Replace(" ", "▁")), True),
    "Llama 2's": (lambda: sentencepiece(splitter=pre_tokenizers.Metaspace()), False),
}


@pytest.fixture(scope="module", params=KINDS)
def kind(request):
    make, fast = KINDS[request.param]
    return wrap(make()), fast


def test_a_token_is_selected_if_transformers_gives_it_a_selected_character(kind):
    tokenizer, fast = kind
    rng = random.Random(1)
    texts = [
        [some_text(rng), f"{some_text(rng)}x{some_text(rng)}", some_text(rng)] for _ in range(300)
    ]
    records = [
        {"segments": [{"text": text, "label": at == 1} for at, text in enumerate(pieces)]}
        for pieces in texts
    ]
    table = build(records, tokenizer, loss_mask="assistant")
    expected = tokenizer.reference(["".join(each) for each in texts], return_offsets_mapping=True)
    assert table.rows == expected["input_ids"]
    assert table.masks == [
        [end > len(before) and start < len(before + chosen) for start, end in offsets]
        for (before, chosen, _), offsets in zip(texts, expected["offset_mapping"], strict=True)
    ]
    assert ("fastokens" in table.engine) == fast


def test_generation_tags_select_what_they_do_in_transformers(kind):
    tokenizer, fast = kind
    rng = random.Random(2)
    chats = [turns("a", some_text(rng), some_text(rng), some_text(rng)) for _ in range(200)]
    expected = tokenizer.reference.apply_chat_template(
        chats, chat_template=TAGGED, return_assistant_tokens_mask=True
    )
    pairs = zip(expected["input_ids"], expected["assistant_masks"], strict=True)
    table = build(chats, tokenizer, chat_template=TAGGED, loss_mask="assistant", on_bad_row="skip")
    assert [*zip(table.rows, table.masks, strict=True)] == [p for p in pairs if any(p[1])]
    assert ("fastokens" in table.engine) == fast
