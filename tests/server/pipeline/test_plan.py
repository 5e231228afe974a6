import gzip
import random

import pytest

from calibfeed.errors import InvalidRequest
from calibfeed.recipe import Recipe
from calibfeed_server.pipeline import plan
from calibfeed_server.sources.opening import open_records
from calibfeed_server.sources.rules import ReadingRules
from harness.hub import parquet_bytes
from harness.sources import Bench, jsonl
from harness.tables import build, stream, turns, word_ids, word_tokenizer


def sizes(values, rows):
    chunks = list(plan.chunks(0, stream(values), rows))
    assert [chunk.number for chunk in chunks] == list(range(len(chunks)))
    assert [r.index for chunk in chunks for r in chunk.records.records()] == [*range(len(values))]
    return [len(chunk) for chunk in chunks]


def test_the_first_chunk_is_as_long_as_the_table_and_later_ones_grow():
    assert sizes(["a"] * 200, 40) == [40, 20, 30, 45, 65]
    assert sizes(["a"] * 2500, None) == [1024, 1024, 452]


def test_large_records_make_short_chunks_that_grow_to_a_bound():
    for rows in (None, 16_384):
        assert sizes(["a" * 200_000] * 68, rows) == [3, 3, 6, 6, 8, 8, 11, 11, 11, 1]
    assert sizes(["a" * 200_000] * 37, 100) == [3, 3, 6, 6, 6, 6, 6, 1]


@pytest.mark.parametrize("step", [1, -1])
def test_what_a_record_gives_does_not_depend_on_the_records_before_it(step):
    values = [{"topic": "w9"}, {"text": "w0 w1", "topic": "w8"}][::step]
    table = build(values, word_tokenizer(), on_bad_row="skip")
    assert (table.rows, table.report["dropped"]) == ([word_ids(2)], {"bad_row": 1})


def test_an_error_of_the_map_beyond_the_last_row_is_no_error():
    values = ["w0", {"messages": turns("w1")}]
    assert build(values, word_tokenizer(), num_samples=1).rows == [word_ids(1)]
    with pytest.raises(InvalidRequest, match="no chat template"):
        build(values, word_tokenizer(), num_samples=2)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("ending", ["jsonl", "jsonl.gz", "parquet"])
def test_a_chunk_says_about_how_many_records_its_source_has(tmp_path, ending, shuffle):
    noise = random.Random(0)
    rows = [{"text": noise.randbytes(300).hex()} for _ in range(2000)]
    data = parquet_bytes(rows) if ending == "parquet" else jsonl(rows)
    data = gzip.compress(data, 1) if ending.endswith("gz") else data
    bench = Bench(tmp_path)
    resolved = bench.resolve({f"{number}.{ending}": data for number in range(3)})
    recipe = Recipe(resolved.source, tokenizer="unused", num_samples=None, shuffle=shuffle)
    with open_records(resolved, bench.access, tmp_path, recipe, ReadingRules()) as opened:
        total = next(plan.chunks(0, opened, None)).total
    assert total == pytest.approx(6000, rel=0 if shuffle else 0.25)
