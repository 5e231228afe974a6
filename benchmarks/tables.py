"""Tables of random ids from a large vocabulary, and the check and the rate of a pass over one."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import calibfeed
from benchmarks import reference
from benchmarks.programs.stopwatch import SEQ_LEN

_VOCABULARY = 150_000

Rows = list[NDArray[np.int32]]


def random_rows(count: int, *, equal: bool = True) -> Rows:
    rng = np.random.default_rng(0)
    lengths = [SEQ_LEN] * count if equal else rng.integers(1, SEQ_LEN + 1, count).tolist()
    return [rng.integers(0, _VOCABULARY, length, np.int32) for length in lengths]


def prepare(rows: Rows, server: str, folder: Path) -> calibfeed.Recipe:
    """Has the server build a table of exactly these rows."""
    source, tokenizer = folder / f"ids-{sum(map(len, rows))}.parquet", folder / "tokenizer"
    pq.write_table(pa.table({"input_ids": rows}), source)
    if not tokenizer.exists():
        words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(_VOCABULARY)}, "w0"))
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tokenizer)
    recipe = calibfeed.Recipe(
        source, tokenizer=tokenizer, num_samples=len(rows), seq_len=SEQ_LEN, shuffle=False
    )
    calibfeed.Client(server).prepare(recipe)
    return recipe


def check(batches: Iterable[Any], rows: Rows, who: str, *, in_order: bool = True) -> None:
    """The batches hold these rows, as int64 ids with an int64 mask."""
    got, expected = [], [row.astype(np.int64).tobytes() for row in rows]
    for batch in batches:
        ids, mask = (np.asarray(batch[name]) for name in ("input_ids", "attention_mask"))
        reference.expect(ids.dtype == mask.dtype == np.int64, who)
        got += [row[kept == 1].tobytes() for row, kept in zip(ids, mask, strict=True)]
    reference.expect(got == expected if in_order else sorted(got) == sorted(expected), who)


def rate(batches: Iterable[Any], rows: Rows) -> float:
    """Million tokens a second, padding apart."""
    started = time.perf_counter()
    for _ in batches:
        pass
    return sum(map(len, rows)) / (time.perf_counter() - started) / 1e6
