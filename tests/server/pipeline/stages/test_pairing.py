"""`text_pair=`, `target=` and `pad_to=` give what the tokenizer itself makes of a batch."""

import numpy as np
import pytest

import calibfeed
from calibfeed import InvalidRequest, Recipe, Source
from harness.hub import parquet_bytes
from harness.media import assert_same
from harness.models import BERT, GPT2, T5, XLMR, reference

pytestmark = pytest.mark.filterwarnings("ignore:Padding is")

FIRSTS = ["How many people live in Berlin?", "Rain.", "Why " * 30, "What is the capital of France?"]
SECONDS = ["Berlin has 3.5 million inhabitants.", "It " * 40, "So " * 25, "Cats sleep."]
ROWS = [{"a": a, "meta": {"b": b}} for a, b in zip(FIRSTS, SECONDS, strict=True)]
CUT = {"truncation": True, "max_length": 24, "return_tensors": "np"}
PAIR, TARGET = {"text": "a", "text_pair": "meta.b"}, {"text": "a", "target": "{meta.b}"}


@pytest.fixture
def prepare(server):
    def prepare(tokenizer, path=None, rows=ROWS, seq_len=24, **options):
        source = Source(path, rows=None if path else rows, **options)
        recipe = Recipe(
            source, tokenizer=tokenizer, num_samples=None, shuffle=False, seq_len=seq_len
        )
        return calibfeed.Client(server.address).prepare(recipe)

    return prepare


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [
        (BERT, PAIR, "text_pair"),
        (XLMR, PAIR, "text_pair"),
        (T5, TARGET, "text_target"),
        (BERT, TARGET, "text_target"),
    ],
)
def test_batches_are_the_tokenizers_own(prepare, name, ours, theirs, side):
    table, tokenizer = prepare(name, **ours), reference(name)
    for size in (1, 2, 4):
        for at, batch in zip(
            range(0, 4, size), table.numpy(batch_size=size, padding_side=side), strict=True
        ):
            texts = {"text": FIRSTS[at : at + size], theirs: SECONDS[at : at + size]}
            assert_same(batch, tokenizer(**texts, padding=True, padding_side=side, **CUT))
    [wide] = table.numpy(batch_size=4, pad_to=30, padding_side=side)
    for key, own in tokenizer(
        FIRSTS, **{theirs: SECONDS}, padding=True, padding_side=side, **CUT
    ).items():
        pad = tokenizer.pad_token_id if key in ("input_ids", "labels") else 0
        spare = (6, 0) if side == "left" else (0, 6)
        assert np.array_equal(wide[key], np.pad(own, [(0, 0), spare], constant_values=pad))
    whole, kept = (
        tokenizer(FIRSTS, **{theirs: SECONDS}, truncation=cut, max_length=24 if cut else None)
        for cut in (False, True)
    )
    keys = whole.keys() & {"input_ids", "labels"}
    lost = sum(len(a) - len(b) for key in keys for a, b in zip(whole[key], kept[key], strict=True))
    assert table.report["tokens_cut"] == lost > 0


def test_parquet_gives_the_same_and_a_record_without_a_target_is_empty(prepare, tmp_path):
    rows = [*ROWS, {"a": "Alone.", "meta": {"b": None}}]
    (path := tmp_path / "rows.parquet").write_bytes(parquet_bytes(rows))
    table = prepare(T5, path, **TARGET)
    assert (table.digest, table.report["dropped"]) == (prepare(T5, **TARGET).digest, {"empty": 1})


def test_labels_for_a_loss_are_the_targets_with_minus_100(prepare):
    table = prepare(T5, **TARGET)
    first, second = table.numpy(batch_size=3, tail="pad", extra_columns=["labels"], pad_to=24)
    own = reference(T5)(text_target=SECONDS, padding=True, **CUT)
    expected = np.where(own.attention_mask, own.input_ids, -100)
    assert np.array_equal(first["labels"], expected[:3])
    assert np.array_equal(second["labels"][0], expected[3]) and (second["labels"][1:] == -100).all()


def test_an_encoder_decoders_labels_are_not_silently_its_inputs(prepare, recwarn):
    prepare(GPT2, text="a").numpy(extra_columns=["labels"])
    assert not recwarn
    for tokenizer in (T5, reference(T5)):
        with pytest.warns(UserWarning, match=r"only repeat the inputs.*target="):
            prepare(tokenizer, text="a").numpy(extra_columns=["labels"])


def test_pad_to_gives_one_width_and_never_cuts(prepare):
    table = prepare(BERT, text="a", seq_len=512)
    own = reference(BERT)(FIRSTS, padding="max_length", max_length=32, return_tensors="np")
    assert_same(next(iter(table.numpy(batch_size=4, pad_to=32))), own)
    for rank in (0, 1):  # The long row is in the second share.
        with pytest.raises(InvalidRequest, match="Row 2 has 32 tokens, and pad_to=31 never cuts"):
            next(iter(table.numpy(pad_to=31, dp_rank=rank, dp_size=2)))
    with pytest.raises(InvalidRequest, match="Row 1 has 41 labels"):
        next(iter(prepare(T5, seq_len=512, **TARGET).numpy(pad_to=40)))
    with pytest.raises(InvalidRequest, match="collate='flatten'"):
        table.numpy(pad_to=32, collate="flatten")


def test_pad_to_on_a_live_table_needs_its_seq_len(server):
    client = calibfeed.Client(server.address)
    client.writer("padded", tokenizer=GPT2, seq_len=8).put({"input_ids": [[5, 6]]})
    assert next(iter(client.dataset("padded").numpy(layout="strided", pad_to=8)))[
        "input_ids"
    ].shape == (1, 8)
    with pytest.raises(InvalidRequest, match="may yet get a row"):
        next(iter(client.dataset("padded").numpy(layout="strided", pad_to=7)))
    client.remove("padded")


@pytest.mark.parametrize(
    ("sources", "options", "message"),
    [
        ([{"target": "b"}], {}, "needs text="),
        ([{**PAIR, "as_chat": True}], {}, "cannot go with a chat"),
        ([{**PAIR, "join": " "}], {}, "not both"),
        ([PAIR], {"fit": "pack"}, "fit must be 'truncate' or 'full'"),
        ([PAIR], {"loss_mask": "assistant"}, "loss_mask= cannot apply"),
        ([TARGET, {}], {}, "Give each source target="),
    ],
)
def test_options_that_cannot_go_together(sources, options, message):
    with pytest.raises(InvalidRequest, match=message):
        Recipe([Source("a.jsonl", **each) for each in sources], tokenizer=T5, **options)


def test_a_missing_column_and_too_little_room_are_named(prepare):
    with pytest.raises(InvalidRequest, match=r"no column 'c'; the columns are 'a', 'meta'"):
        prepare(T5, text="a", target="c")
    with pytest.raises(InvalidRequest, match="no room beside the 3 special tokens"):
        prepare(BERT, seq_len=3, **PAIR)


@pytest.mark.slow
def test_the_real_models_run_on_the_batches(prepare):
    import torch
    from transformers import AutoModelForSeq2SeqLM, AutoModelForSequenceClassification

    reranker = AutoModelForSequenceClassification.from_pretrained(BERT)
    translator = AutoModelForSeq2SeqLM.from_pretrained(T5)
    [pairs] = prepare(BERT, **PAIR).loader(batch_size=4, pad_to=32)
    rows = [{"en": "The house is small.", "de": "Das Haus ist klein.", "other": "Katzen schlafen."}]
    text = "translate English to German: {en}"
    right, wrong = (
        next(iter(prepare(T5, rows=rows, text=text, target=t).loader())) for t in ("de", "other")
    )
    with torch.no_grad():
        scores = reranker(**pairs).logits[:, 0]
        assert scores[0] > 0 > scores[3]
        assert translator(**right).loss < 1 < translator(**wrong).loss
