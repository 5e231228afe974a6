"""Records that are arrays of tokens give the table that the same records give as lists."""

import random

import numpy as np
import pytest

from calibfeed.errors import InvalidRequest
from calibfeed.recipe import FITS, Recipe, Source
from calibfeed_server.pipeline.build import Input, Output, build_rows
from calibfeed_server.pipeline.stages.rendering import Render
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.sources.records import from_records
from calibfeed_server.store.table import Table, TableWriter
from harness.tables import BOS, EOS, build, word_ids, word_tokenizer

COLUMNS = [
    (),
    ("labels", "attention_mask"),
    ("token_type_ids", "loss_mask", "labels", "position_ids"),
    ("assistant_masks",),
]


def records(columns):
    rng = random.Random(0)
    for _ in range(60):
        ids = [BOS] * rng.randrange(2) + word_ids(rng.randrange(20), rng.randrange(3))
        ids += [EOS] * rng.randrange(3)
        flags = [int(rng.random() < 0.8) for _ in ids]
        own = {"labels": [7 if flag else -100 for flag in flags], "position_ids": range(len(ids))}
        yield {"input_ids": ids} | {name: list(own.get(name, flags)) for name in columns}


def as_arrays(rows):
    return [{name: np.array(cell, np.int64) for name, cell in row.items()} for row in rows]


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize("columns", COLUMNS, ids=str)
def test_arrays_skip_the_stages_and_give_their_table(monkeypatch, columns, fit):
    rows, tokenizer = list(records(columns)), word_tokenizer(bos=True)
    options = {
        "fit": fit,
        "seq_len": 9,
        "dedupe": True,
        "loss_mask": (columns and "assistant") or None,
    }
    expected = build(rows, tokenizer, **options)
    monkeypatch.delattr(Render, "_document")
    assert build(as_arrays(rows), tokenizer, **options) == expected


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"input_ids": [9, 999], "attention_mask": [1, 1]}, "token id 999 is outside"),
        ({"input_ids": [9, -1], "attention_mask": [1, 1]}, "token id -1 is outside"),
        ({"input_ids": [9, 9], "attention_mask": [1, 2]}, "only 0 and 1"),
        ({"input_ids": [9, 9], "attention_mask": [1]}, "has 1 value"),
    ],
)
def test_a_fault_in_an_array_is_that_record_s(odd, message):
    rows = as_arrays([{"input_ids": [8], "attention_mask": [1]}, odd])
    with pytest.raises(InvalidRequest, match=f"line 2: .*{message}"):
        build(rows, word_tokenizer())


def test_positions_that_start_again_are_segments():
    rows = as_arrays([{"input_ids": word_ids(5), "position_ids": [0, 1, 0, 1, 2]}])
    assert build(rows, word_tokenizer()).segments == [[2, 3]]


def test_builds_that_share_a_set_of_digests_drop_each_other_s_duplicates(tmp_path):
    source, seen, hashes = Source("live"), set(), bytearray()
    recipe = Recipe(source, tokenizer="unused", num_samples=None, dedupe=True)

    def put(writer, *lengths):
        stream = from_records(as_arrays({"input_ids": word_ids(n)} for n in lengths), "put")
        given = [Input(source, stream)], word_tokenizer(), Settings(), Output(writer, hashes.extend)
        return build_rows(recipe, *given, seen=seen, allow_empty=True).report["dropped"]

    with TableWriter(tmp_path / "table", Settings(), loss_mask=False) as writer:
        dropped = [put(writer, 1, 2), put(writer, 2, 3), put(writer, 1, 3)]
    assert dropped == [{}, {"duplicate": 1}, {"duplicate": 2}]
    assert Table(tmp_path / "table").input_ids.lengths.tolist() == [1, 2, 3]
    assert len(hashes) == 3 * 24
