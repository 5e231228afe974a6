import random
import warnings

import numpy as np
import pytest
import torch

import calibfeed
from calibfeed.loading.placement import as_arrays, as_tensors, check_dtype
from harness.models import GPT2, SMOL, XLMR, reference
from harness.shares import SMOL_PAD as P
from harness.shares import numbered_rows, plain, prepare

pytestmark = pytest.mark.filterwarnings("ignore:Padding is", "ignore:Cutting batches")

ALL = ("labels", "position_ids", "row_id", "is_repeat")
X = -100


@pytest.fixture(scope="module")
def ragged(server):
    rows = [
        {"input_ids": [10, 11], "loss_mask": [0, 1]},
        {
            "input_ids": [20, 21, 22, 23, 24],
            "loss_mask": [1, 0, 1, 1, 1],
            "position_ids": [0, 1, 2, 0, 1],
        },
    ]
    return prepare(server, rows, loss_mask="assistant")


def only_batch(dataset, **options):
    (batch,) = plain(dataset.loader(batch_size=2, extra_columns=ALL, **options))
    assert (batch.pop("row_id"), batch.pop("is_repeat")) == ([0, 1], [False, False])
    return batch


def test_padding_on_the_right(ragged):
    assert only_batch(ragged) == {
        "input_ids": [[10, 11, P, P, P], [20, 21, 22, 23, 24]],
        "attention_mask": [[1, 1, 0, 0, 0], [1, 1, 1, 1, 1]],
        "loss_mask": [[0, 1, 0, 0, 0], [1, 0, 1, 1, 1]],
        "position_ids": [[0, 1, 0, 0, 0], [0, 1, 2, 0, 1]],
        "labels": [[X, 11, X, X, X], [20, X, 22, 23, 24]],
    }


def test_padding_on_the_left(ragged):
    assert only_batch(ragged, padding_side="left") == {
        "input_ids": [[P, P, P, 10, 11], [20, 21, 22, 23, 24]],
        "attention_mask": [[0, 0, 0, 1, 1], [1, 1, 1, 1, 1]],
        "loss_mask": [[0, 0, 0, 0, 1], [1, 0, 1, 1, 1]],
        "position_ids": [[0, 0, 0, 0, 1], [0, 1, 2, 0, 1]],
        "labels": [[X, X, X, X, 11], [20, X, 22, 23, 24]],
    }


def test_flattening_gives_positions_and_no_mask(ragged):
    assert only_batch(ragged, collate="flatten") == {
        "input_ids": [[10, 11, 20, 21, 22, 23, 24]],
        "loss_mask": [[0, 1, 1, 0, 1, 1, 1]],
        "position_ids": [[0, 1, 0, 1, 2, 0, 1]],
        "labels": [[X, 11, 20, X, 22, 23, 24]],
    }
    assert "position_ids" in next(iter(ragged.loader(collate="flatten")))


def test_cutting_keeps_the_start_of_each_row(ragged):
    assert only_batch(ragged, collate="truncate") == {
        "input_ids": [[10, 11], [20, 21]],
        "attention_mask": [[1, 1], [1, 1]],
        "loss_mask": [[0, 1], [1, 0]],
        "position_ids": [[0, 1], [0, 1]],
        "labels": [[X, 11], [20, X]],
    }


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"batch_size": 2}, ["Padding is 30.0% "]),
        ({"batch_size": 2, "collate": "truncate"}, ["loses 42.9% "]),
        ({"batch_size": 2, "collate": "flatten"}, []),
        ({}, []),
    ],
)
def test_one_warning_gives_the_share_and_the_way_out(ragged, options, expected):
    loader = ragged.loader(**options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(loader), list(loader)
    for warning, text in zip(caught, expected, strict=True):
        assert text in str(warning.message) and "collate='flatten'" in str(warning.message)
        assert warning.filename == __file__


def test_uneven_steps_are_dropped_or_padded_with_marked_repeats(server):
    table = prepare(server, numbered_rows([3] * 5))
    options = {"dp_size": 2, "batch_size": 2, "extra_columns": ALL}
    for rank, marks in enumerate([[False, False, True, True], [False, False, False, True]]):
        dropped = table.loader(dp_rank=rank, tail="drop", **options)
        padded = table.loader(dp_rank=rank, tail="pad", **options)
        assert (len(dropped), len(list(dropped)), len(padded)) == (1, 1, 2)
        repeat, labels, ids = (
            torch.cat([batch[name] for batch in padded])
            for name in ("is_repeat", "labels", "input_ids")
        )
        assert repeat.tolist() == marks
        assert (labels[repeat] == X).all() and torch.equal(labels[~repeat], ids[~repeat])


@pytest.mark.parametrize("batch_size", [1, 7, 150, 5000])
def test_batches_across_many_messages_equal_the_tokenizers_padding(server, batch_size):
    rng = random.Random(0)
    rows = numbered_rows([rng.choice([1, 2, rng.randint(1, 2048)]) for _ in range(700)])
    loader = prepare(server, rows).numpy(
        batch_size=batch_size, order="shuffled", padding_side="left", extra_columns=["row_id"]
    )
    seen = []
    for batch in loader:
        seen.append(batch.pop("row_id").tolist())
        own = {"input_ids": [rows[row] for row in seen[-1]]}
        assert plain([batch]) == [dict(reference(SMOL).pad(own, padding_side="left"))]
    assert [len(own) for own in seen[:-1]] == [batch_size] * (len(loader) - 1)
    assert sorted(row for own in seen for row in own) == list(range(700))


@pytest.mark.slow
@pytest.mark.parametrize("name", [GPT2, XLMR, "google-bert/bert-base-uncased"])
def test_other_vocabularies_give_the_models_own_inputs(server, name):
    """GPT-2 has no pad token, XLM-R has ids beyond 16 bits, and BERT takes token types."""
    texts, tokenizer = ["one", "Привет, 世界: zebras quantize kaleidoscopes ☃ 🦓"], reference(name)
    source = calibfeed.Source(rows=texts)
    options = {"tokenizer": name, "num_samples": 2, "shuffle": False, "batch_size": 2}
    (batch,) = calibfeed.loader(source, server=server.address, **options)
    expected, mask = tokenizer(texts), batch["attention_mask"].bool()
    assert batch.keys() == expected.keys()
    for key, rows in expected.items():
        assert [values[own].tolist() for values, own in zip(batch[key], mask, strict=True)] == rows
    assert batch["input_ids"].max() < len(tokenizer)
    assert name != XLMR or batch["input_ids"].max() >= 2**16


@pytest.mark.slow
@pytest.mark.parametrize(("count", "length"), [(512, 8192), (2, 2_500_000)])
def test_a_large_batch_arrives_whole(server, count, length):
    rows = numbered_rows([length] * count)
    (batch,) = prepare(server, rows, seq_len=length).loader(batch_size=count)
    assert torch.equal(batch["input_ids"], torch.tensor(rows))


def test_large_batches_that_are_kept_stay_as_they_were_while_others_come_and_go(
    server, monkeypatch
):
    monkeypatch.setattr("calibfeed.loading.spares.LEAST_BYTES", 8 * 8192 * 8)
    monkeypatch.setattr("calibfeed.loading.collation._LEAST_SPARED_TOKENS", 8 * 8192)
    rows = numbered_rows([8192] * 48)
    batches = prepare(server, rows, seq_len=8192).loader(batch_size=8)
    kept = []
    for number, batch in enumerate(batches):
        if number % 2:
            batch["attention_mask"].zero_()
        else:
            kept.append(batch)
    expected = torch.tensor(rows).split(8)[::2]
    assert all(torch.equal(b["input_ids"], ids) for b, ids in zip(kept, expected, strict=True))
    assert all(batch["attention_mask"].eq(1).all() for batch in kept)


def test_dtype_casts_floating_tensors_alone():
    arrays = {"input_ids": np.array([[1]]), "pixel_values": np.array([0.5], np.float32)}
    tensors = as_tensors(None, check_dtype("dtype", torch.bfloat16))(arrays)
    assert [tensor.dtype for tensor in tensors.values()] == [torch.int64, torch.bfloat16]
    cast = as_arrays(None, check_dtype("dtype", np.float16))(arrays)
    assert [array.dtype for array in cast.values()] == [np.int64, np.float16]
