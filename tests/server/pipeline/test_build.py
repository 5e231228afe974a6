"""Seeded properties of whole builds."""

import itertools
import random

import pytest

from calibfeed.errors import InvalidRequest, LimitExceeded, NotEnoughData, Unavailable
from calibfeed.recipe import FITS
from calibfeed_server.pipeline import plan
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.sources.records import Record
from harness.tables import BOS, EOS, build, build_mix, word_ids, word_tokenizer, words

BROKEN = Record(0, 6, "rows.jsonl line 7", None, "the line is cut off")


def corpus(seed, size=400):
    """Lengths and first words; a length of 0 is an empty record, and None a bad one."""
    rng = random.Random(seed)
    lengths = [None, 0, 1, 2, 5, 9, 14, 15, 16, 17, 40]
    return [(rng.choice(lengths), rng.randrange(60)) for _ in range(size)]


def records(shapes):
    return [7 if length is None else words(length, start) for length, start in shapes]


def options(seed, fit):
    rng = random.Random(seed)
    chosen = {"dedupe": rng.random() < 0.5, "min_len": rng.choice([None, 4])}
    return {"fit": fit, "seq_len": 16, "on_bad_row": "skip", "seed": seed, **chosen}


def tokenizer_for(seed):
    return word_tokenizer(bos=seed % 2 == 1, eos=seed % 4 == 3)


each_case = pytest.mark.parametrize(("fit", "seed"), list(itertools.product(FITS, range(4))))


@each_case
@pytest.mark.parametrize("skip", [0, 5])
def test_every_record_and_token_up_to_the_last_row_is_accounted_for(monkeypatch, fit, seed, skip):
    monkeypatch.setattr(plan, "CHUNK_RECORDS", 1)
    shapes, tokenizer = corpus(seed), tokenizer_for(seed)
    source = iter(records(shapes))
    table = build(source, tokenizer, num_samples=20, skip=skip, **options(seed, fit))
    report, kept = table.report, set(itertools.chain(*table.records))
    consumed = len(shapes) - len(list(source))
    assert report["rows_read"] == consumed == len(kept) + sum(report["dropped"].values())
    assert report["rows_kept"] == len(kept)
    assert report["dropped"].get("bad_row", 0) == sum(n is None for n, _ in shapes[:consumed])
    assert report["tokens"] == sum(map(len, table.rows))
    assert sum(band["rows"] for band in report["histogram"]) == report["rows"] == 20
    bos, eos = len(tokenizer.prefix), len(tokenizer.suffix)
    added = len(kept) + 20 * bos if fit == "pack" else len(kept) * (bos + eos)
    assert report["tokens"] + report["tokens_cut"] == sum(shapes[i][0] for i in kept) + added


@pytest.mark.parametrize("seed", range(8))
def test_packing_loses_and_invents_no_token(seed):
    shapes, tokenizer = corpus(seed), tokenizer_for(seed)
    table = build(records(shapes), tokenizer, fit="pack", seq_len=16, on_bad_row="skip")
    bos = [BOS] * len(tokenizer.prefix)
    stream = [token for n, start in shapes if n for token in (*word_ids(n, start), EOS)]
    room = 16 - len(bos)
    expected = [bos + stream[at : at + room] for at in range(0, len(stream) - room + 1, room)]
    assert table.rows == expected


@pytest.mark.parametrize("seed", range(4))
def test_packing_whole_records_loses_and_invents_none(seed):
    shapes = corpus(seed, 1000)
    table = build(
        records(shapes), word_tokenizer(), fit="pack_whole", seq_len=16, on_bad_row="skip"
    )
    fitting = [index for index, (n, _) in enumerate(shapes) if n and n <= 16]
    assert sorted(itertools.chain(*table.records)) == fitting
    for row, indexes, segments in zip(table.rows, table.records, table.segments, strict=True):
        assert row == [token for index in indexes for token in word_ids(*shapes[index])]
        assert segments == [shapes[index][0] for index in indexes] and len(row) <= 16


@pytest.mark.parametrize("fit", [fit for fit in FITS if fit != "pack_whole"])
@pytest.mark.parametrize("seed", range(4))
def test_a_smaller_sample_is_a_prefix_of_a_larger_and_skip_gives_the_rest(fit, seed):
    def rows(**size):
        return build(records(corpus(seed)), tokenizer_for(seed), **size, **options(seed, fit)).rows

    assert rows(num_samples=7) + rows(num_samples=23, skip=7) == rows(num_samples=30) == rows()[:30]


@pytest.mark.parametrize("fit", ["truncate", "pack_whole"])
@pytest.mark.parametrize("given", [({}, {}), ({"weight": 3}, {}), ({"num_samples": 4}, {})])
def test_a_held_out_table_shares_no_record_with_the_first(fit, given):
    def used(**size):
        parts = [(records(corpus(seed)), source) for seed, source in enumerate(given)]
        table = build_mix(parts, word_tokenizer(), **size, **{**options(0, fit), "dedupe": True})
        return {(s, i) for s, row in zip(table.sources, table.records, strict=True) for i in row}

    assert not used(num_samples=13) & used(num_samples=10, skip=13)


@each_case
def test_the_table_and_report_do_not_depend_on_chunk_size(monkeypatch, fit, seed):
    def outcome(chunk_records, chunk_bytes):
        monkeypatch.setattr(plan, "CHUNK_RECORDS", chunk_records)
        monkeypatch.setattr(plan, "CHUNK_BYTES", chunk_bytes)
        parts = [(records(corpus(seed)), {"weight": 2}), (records(corpus(seed + 9)), {})]
        table = build_mix(parts, tokenizer_for(seed), num_samples=25, **options(seed, fit))
        return table.files, table.report

    assert outcome(1, 10**6) == outcome(7, 10**6) == outcome(1000, 100) == outcome(1000, 10**6)


def test_a_broken_line_is_an_error_or_one_counted_row():
    values = ["w1"] * 6 + [BROKEN, "w2"]
    with pytest.raises(InvalidRequest, match=r"rows.jsonl line 7: the line is cut off"):
        build(values, word_tokenizer())
    report = build(values, word_tokenizer(), on_bad_row="skip").report
    assert (report["rows"], report["dropped"]) == (7, {"bad_row": 1})


def test_no_fault_beyond_the_last_row_is_an_error():
    def failing():
        yield from ["w1", "w2", BROKEN, "w3"]
        raise Unavailable("The Hub went away.")

    assert build(failing(), word_tokenizer(), num_samples=2).report["rows_read"] == 2
    assert len(build(failing(), word_tokenizer(), num_samples=3, on_bad_row="skip").rows) == 3
    with pytest.raises(Unavailable):
        build(failing(), word_tokenizer(), num_samples=4, on_bad_row="skip", allow_fewer=True)


def test_reading_follows_the_sample_and_not_the_source():
    numbers = itertools.count()
    build((words(number % 20 + 1) for number in numbers), word_tokenizer(), num_samples=40)
    assert next(numbers) == 40


def test_fewer_rows_are_an_error_unless_allowed_and_none_always_is():
    with pytest.raises(NotEnoughData, match=r"2 rows of the 3 asked for.*allow_fewer=True"):
        build(["w1", "w2"], word_tokenizer(), num_samples=3)
    assert len(build(["w1", "w2"], word_tokenizer(), num_samples=3, allow_fewer=True).rows) == 2
    with pytest.raises(NotEnoughData, match=r"first bad row is rows.jsonl line 7"):
        build([BROKEN], word_tokenizer(), allow_fewer=True, on_bad_row="skip")


def test_a_slice_that_is_too_small_names_dp_size():
    with pytest.raises(NotEnoughData, match="dp_size=1"):
        build(["w1"], word_tokenizer(), source={"split": "train[128:256]"}, num_samples=512)


@pytest.mark.parametrize("sources", [1, 2])
def test_an_endless_source_stops_at_the_limit_on_tables(sources):
    parts = [(itertools.repeat({"input_ids": word_ids(2048)}), {})] * sources
    with pytest.raises(LimitExceeded, match="--max-table-bytes"):
        build_mix(parts, word_tokenizer(), settings=Settings(max_table_bytes=2**20))


def test_progress_ends_at_the_reports_counts():
    calls = []
    build(["w1", "", "w2"], word_tokenizer(), progress=lambda *counts: calls.append(counts))
    assert calls[-1] == (2, 3, 2) and calls == sorted(calls)


def test_the_histogram_gives_full_rows_a_band_of_their_own():
    table = build([words(n) for n in (3, 3, 8, 11, 12, 30)], word_tokenizer(), seq_len=12)
    bands = [(band["min"], band["max"], band["rows"]) for band in table.report["histogram"]]
    assert bands == [(2, 3, 2), (4, 7, 0), (8, 11, 2), (12, 12, 2)]
