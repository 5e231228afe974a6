"""Where auto-round streams a data set, the records are those of `datasets`' own stream."""

import random

import datasets
import numpy as np
import pytest
from packaging.version import Version

from calibfeed import Client, Recipe
from harness.hub import parquet_bytes
from harness.jobs import rows_of
from harness.models import SMOL, reference
from harness.sources import jsonl

AS_DATASETS_SHUFFLES = pytest.mark.skipif(
    Version(datasets.__version__) < Version("5.2"),
    reason="the expected order is that of datasets 5.2, and earlier ones shuffle otherwise",
)

ROLES = ("user", "assistant")
COMPAT = {"shuffle": True, "compat": "auto-round"}


def shards(sizes, ending="parquet"):
    write = jsonl if ending == "jsonl" else lambda rows: parquet_bytes(rows, row_group_size=170)
    return {
        f"data/train-{shard:05}-of-{len(sizes):05}.{ending}": write(
            [{"text": f"{shard}:{at}"} for at in range(size)]
        )
        for shard, size in enumerate(sizes)
    }


def stream(files, folder):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return datasets.load_dataset(str(folder), split="train", streaming=True)


@pytest.fixture(autouse=True)
def no_pause_after_a_stream(monkeypatch):
    monkeypatch.setattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0)


@AS_DATASETS_SHUFFLES
@pytest.mark.parametrize(
    "files",
    [shards([450 + 37 * at for at in range(13)]), shards([1234, 5, 777], "jsonl"), shards([300])],
    ids=["more shards than are read at once", "uneven", "less than the buffer"],
)
def test_the_order_is_that_of_a_shuffled_stream(hub, bench, tmp_path, files):
    hub.publish("BAAI/CCI3-HQ", files)
    theirs = stream(files, tmp_path / "copy").shuffle(seed=7).take(10_000)
    expected = list(theirs.map(lambda batch: batch, batched=True))
    assert bench.values("cci3-hq", seed=7, **COMPAT) == expected


@AS_DATASETS_SHUFFLES
def test_code_is_shuffled_again_and_ends_after_10000_records(hub, bench, tmp_path):
    hub.publish("nvidia/OpenCodeInstruct", files := shards([3500] * 3))
    expected = list(stream(files, tmp_path / "copy").shuffle(seed=42).take(10_000))
    random.Random(42).shuffle(expected)
    assert bench.values("opencode-instruct", **COMPAT) == expected


def test_modelscopes_fineweb_is_its_first_10000_records_shuffled(modelscope, bench):
    modelscope.publish("datasets/AI-ModelScope/fineweb-edu", shards([6000] * 5))
    records = bench.records("ms://AI-ModelScope/fineweb-edu", **COMPAT)
    positions = [6000 * record.file + record.index for record in records]
    assert positions == np.random.default_rng(42).permutation(10_000).tolist()
    assert modelscope.downloads("0000[234]-of") == []


@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceFW/fineweb-edu",
        "BAAI/CCI3-HQ",
        "nvidia/OpenCodeInstruct",
        "HuggingFaceH4/ultrachat_200k",
        "openbmb/Ultra-FineWeb",
    ],
)
def test_a_sample_touches_only_ten_shards(hub, bench, name):
    hub.publish(name, shards([1100] * 12))
    assert len(bench.values(f"hf://{name}", 64, **COMPAT)) == 64
    assert len({asked.path for asked in hub.asked if asked.path.endswith(".parquet")}) == 10


@pytest.mark.slow
def test_ultrachats_turns_and_the_records_of_code_are_joined(hub, start_server, saved_tokenizer):
    tokenizer = reference(SMOL)
    words = ["Name a colour, please.", "Blue is one of them."]
    turns = [{"role": role, "content": text} for role, text in zip(ROLES, words, strict=True)]
    chats = {"data/train_sft-00000-of-00001.parquet": parquet_bytes([{"messages": turns}])}
    hub.publish("HuggingFaceH4/ultrachat_200k", chats)
    code = [{"input": words[0], "output": words[1]}] * 3
    hub.publish("nvidia/OpenCodeInstruct", {"train.jsonl": jsonl(code)})
    expected = {
        "ultrachat_200k": tokenizer("".join(words))["input_ids"][:10],
        "opencode-instruct": (tokenizer("\n\n".join(words))["input_ids"] * 3)[:20],
    }
    with Client(start_server(workers=1).address) as client:
        for name, row in expected.items():
            sizes = {"nsamples": 1, "seqlen": len(row)}
            recipe = Recipe.from_auto_round(name, tokenizer=saved_tokenizer, **sizes)
            assert rows_of(client.prepare(recipe)) == [row]
