"""Builds that are mapped by several processes of the server's machine."""

import collections
import errno
import itertools
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import calibfeed
from harness.jobs import rows_of
from harness.memory import peak_of_build
from harness.models import SMOL
from harness.server import wait_for
from harness.tables import turns
from harness.traced_builds import (
    contents,
    in_order,
    most_at_once,
    numbered_rows,
    numbered_texts,
    random_recipes,
    write_lines,
)

pytestmark = pytest.mark.slow

# With this much CPU time a chunk, 40 chunks are worth other processes.
COSTLY = {"cpu": 0.04}


def descendants(server):
    return psutil.Process(server.process.pid).children(recursive=True)


def assert_copies_mapped(mapped, rows):
    """Checks that copies began to map in the way that suits a sample of `rows`, or a whole source.

    Chunks 0 and 1 show the cost. For a sample the build's own process then waits for chunk 2, and
    for a whole source it maps that chunk beside its copies.
    """
    assert min(each.number for each in mapped if each.helper) == (3 if rows is None else 2)


def long_rows(folder, rows, length):
    ids = pa.FixedSizeListArray.from_arrays(np.arange(rows * length, dtype=np.int32) % 200, length)
    pq.write_table(pa.table({"input_ids": ids}), path := folder / f"{rows}.parquet")
    return path


def test_bytes_and_report_are_the_same_for_any_number_of_processes(
    client, start_server, trace, tokenizer, tmp_path
):
    """The server with one core is not traced, so its chunks are also of another size."""
    recipes = random_recipes(tmp_path, tokenizer, 9)
    alone = calibfeed.Client(start_server(cores=1).address)
    expected = [contents(alone.prepare(recipe)) for recipe in recipes]
    for recipe in recipes:
        trace.order(recipe.seed, slow={"3": 0.03}, **COSTLY)  # Results come out of order.
    assert [contents(client.prepare(recipe)) for recipe in recipes] == expected
    helped = [any(each.helper for each in trace.mapped(recipe.seed)) for recipe in recipes]
    assert sum(helped) >= 6
    reasons = {reason for _, _, report in expected for reason in report["dropped"]}
    assert {"bad_row", "duplicate"} <= reasons


@pytest.mark.parametrize(("seed", "fit"), [(150, "pack"), (151, "pack_whole")])
def test_packed_masks_from_fastokens_are_the_same_for_any_number_of_processes(
    start_server, trace, tmp_path, seed, fit
):
    """A real tokenizer splits characters, so masks rest on offsets derived from bytes."""
    rng, words = random.Random(seed), ["naïve", "你好", "🇫🇷", "x**2\n", " it's", "42"]
    texts = ("".join(rng.choices(words, k=rng.randint(1, 6))) for _ in itertools.count())
    chats = [{"messages": turns(*itertools.islice(texts, 4))} for _ in range(700)]
    options = {"fit": fit, "seq_len": 128, "loss_mask": "assistant"}
    recipe = in_order(write_lines(tmp_path / "chats.jsonl", chats), SMOL, seed, **options)
    expected = calibfeed.Client(start_server(cores=1).address).prepare(recipe)
    trace.order(seed, **COSTLY)
    # On the shared server, this tokenizer would stay in the worker whose memory others measure.
    table = calibfeed.Client(start_server(env=trace.env, cores=3).address).prepare(recipe)
    assert contents(table) == contents(expected)
    assert table.manifest["engine"] == expected.manifest["engine"] == "fastokens"
    assert any(each.helper for each in trace.mapped(seed))


def test_a_small_build_maps_only_its_sample_in_its_own_process(client, trace, texts, tokenizer):
    table = client.prepare(in_order(texts, tokenizer, 100, num_samples=120))
    assert rows_of(table) == numbered_rows(120)
    assert [(each.number, each.helper) for each in trace.mapped(100)] == [
        (number, False) for number in range(3)
    ]


@pytest.mark.parametrize(("seed", "rows", "copies"), [(101, 2000, 3), (124, None, 2)])
def test_a_larger_build_uses_all_its_cores_and_no_more(
    client, traced_server, trace, texts, tokenizer, seed, rows, copies
):
    """If every record is wanted, the build's own process maps in the place of one copy."""
    trace.order(seed, sleep=0.03, **COSTLY)
    table = client.prepare(in_order(texts, tokenizer, seed, num_samples=rows))
    assert rows_of(table) == numbered_rows(2000)
    mapped = trace.mapped(seed)
    helpers = [each for each in mapped if each.helper]
    assert len({each.pid for each in helpers}) == copies
    own = [each.resting for each in mapped if not each.helper and each.number > 1]
    assert set(own) == ({True} if rows is None else set())
    assert sorted(each.number for each in mapped) == list(range(40))
    assert most_at_once(mapped) == 3
    assert {each.threads for each in helpers} == {1}
    assert not {each.pid for each in helpers} & trace.loads().keys()
    wait_for(lambda: len(descendants(traced_server)) == 1)


def test_threads_keep_to_the_cores_that_the_server_may_use(start_server, texts, tokenizer):
    server = start_server(prefix=["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))])
    calibfeed.Client(server.address).prepare(in_order(texts, tokenizer, 0))
    (worker,) = descendants(server)
    pools = ("FASTOKENS_BPE_THREADS", "RAYON_NUM_THREADS", "OPENBLAS_NUM_THREADS")
    assert {worker.environ()[name] for name in pools} == {"1"}


@pytest.mark.parametrize(("seed", "rows", "slow"), [(132, 2000, 10), (102, None, 4)])
def test_a_slow_chunk_does_not_let_reading_run_ahead(
    client, trace, texts, tokenizer, seed, rows, slow
):
    """The slow chunk is a copy's. Of a whole source, only chunks 3 to 6 are sure to be."""
    trace.order(seed, slow={str(slow): 1}, **COSTLY)
    client.prepare(in_order(texts, tokenizer, seed, num_samples=rows))
    assert_copies_mapped(trace.mapped(seed), rows)
    mapped = {each.number: each for each in trace.mapped(seed)}
    assert mapped[slow].helper
    meanwhile = [number for number, each in mapped.items() if each.started < mapped[slow].ended]
    assert slow < max(meanwhile) <= slow + 2 * 3


def test_memory_stays_level_at_ten_times_the_size(
    client, traced_server, trace, tokenizer, tmp_path
):
    """The tables have 12 and 117 MiB. Each peak is of the build's own process, and of a helper."""

    def peaks(seed, rows):
        path = long_rows(tmp_path, rows, 2048)
        trace.order(seed, **COSTLY)
        table, _, own = peak_of_build(traced_server, in_order(path, tokenizer, seed))
        assert table.num_rows == rows
        return own, max(each.memory for each in trace.mapped(seed) if each.helper)

    client.prepare(in_order(calibfeed.Source(rows=["w1"]), tokenizer, 118))
    for small, large in zip(peaks(119, 1500), peaks(120, 15_000), strict=True):
        assert large - small < 30


def test_a_sample_is_read_little_beyond_its_end(client, trace, texts, tokenizer):
    trace.order(103, **COSTLY)
    table = client.prepare(in_order(texts, tokenizer, 103, num_samples=1000))
    assert rows_of(table) == numbered_rows(1000)
    mapped = trace.mapped(103)
    assert any(each.helper for each in mapped)
    assert len(mapped) <= 25  # A quarter more than the 20 chunks that it needs.


@pytest.mark.parametrize(
    ("seed", "fate", "rows", "chunk"),
    [(104, "kill", 2000, 9), (105, "hog", 2000, 9), (125, "kill", None, 3), (126, "hog", None, 3)],
)
def test_a_helper_that_is_killed_or_takes_too_much_memory_costs_no_rows(
    client, traced_server, trace, texts, tokenizer, seed, fate, rows, chunk
):
    """Of a whole source, chunk 3 is the first that a helper gets, and it has another waiting."""
    trace.order(seed, **{fate: [chunk]}, **COSTLY)
    before = len(traced_server.events("helper_lost"))
    table = client.prepare(in_order(texts, tokenizer, seed, num_samples=rows))
    assert rows_of(table) == numbered_rows(2000)
    assert [each.helper for each in trace.mapped(seed) if each.number == chunk] == [False]
    reasons = [event["reason"] for event in traced_server.events("helper_lost")[before:]]
    assert {"kill": "it ended", "hog": "the build is at --max-build-memory"}[fate] in reasons


@pytest.mark.parametrize(("seed", "rows", "copies"), [(135, 2000, 3), (136, None, 2)])
def test_a_copy_that_cannot_write_its_result_is_not_replaced(
    client, traced_server, trace, texts, tokenizer, seed, rows, copies
):
    """From chunk 9 on, a limit on the size of the copies' files stands in for a full disk."""
    trace.order(seed, no_room=9, sleep=0.03, **COSTLY)
    before = len(traced_server.events("helper_lost"))
    table = client.prepare(in_order(texts, tokenizer, seed, num_samples=rows))
    assert rows_of(table) == numbered_rows(2000)
    mapped = trace.mapped(seed)
    assert_copies_mapped(mapped, rows)
    assert len({each.pid for each in mapped if each.helper}) == copies
    assert {each.number for each in mapped if not each.helper} >= set(range(9, 40))
    reasons = [event["reason"] for event in traced_server.events("helper_lost")[before:]]
    assert reasons == [f"its result could not be written: {os.strerror(errno.EFBIG)}"] * copies


@pytest.mark.parametrize(("seed", "fate"), [(106, "crash"), (107, "hang"), (108, None)])
def test_what_lies_beyond_the_last_row_is_no_error(client, trace, tokenizer, tmp_path, seed, fate):
    """A filter makes the need hard to foresee, so that chunks beyond the end are handed out."""
    records = [{"keep": n % 2, **record} for n, record in enumerate(numbered_texts(2000))]
    records[1500:] = [{"keep": 1, "text": 7}] * 500
    path = write_lines(tmp_path / "texts.jsonl", records)
    source = calibfeed.Source(path, filters=[("keep", "==", 1)])
    trace.order(seed, slow={"29": 0.3}, **COSTLY, **({fate: 30} if fate else {}))
    table = client.prepare(in_order(source, tokenizer, seed, num_samples=750))
    assert rows_of(table) == numbered_rows(1500)[1::2]
    assert fate or max(each.number for each in trace.mapped(seed)) >= 30


@pytest.mark.parametrize(("seed", "rows"), [(133, 2000), (109, None)])
def test_a_bad_record_before_the_last_row_is_the_same_error(
    client, trace, tokenizer, tmp_path, seed, rows
):
    records = numbered_texts(2000)
    records[1234] = records[1300] = {"text": 7}
    path = write_lines(tmp_path / "texts.jsonl", records)
    trace.order(seed, slow={"24": 0.2}, **COSTLY)
    with pytest.raises(calibfeed.InvalidRequest, match=r"texts\.jsonl line 1235"):
        client.prepare(in_order(path, tokenizer, seed, num_samples=rows))
    assert_copies_mapped(trace.mapped(seed), rows)


@pytest.mark.parametrize(("seed", "rows"), [(134, 2000), (110, None)])
def test_once_fastokens_is_distrusted_no_later_chunk_comes_from_it(
    client, trace, texts, tokenizer, seed, rows
):
    trace.order(seed, mismatch=9, slow={"9": 0.2}, **COSTLY)
    table = client.prepare(in_order(texts, tokenizer, seed, num_samples=rows))
    assert rows_of(table) == numbered_rows(2000)
    mapped = trace.mapped(seed)
    assert_copies_mapped(mapped, rows)
    assert any(each.helper and each.mismatched for each in mapped)
    last = {each.number: each.mismatched for each in mapped}
    assert last == {number: number >= 9 for number in range(40)}


def test_a_mismatch_in_a_chunk_that_is_mapped_ahead_leaves_the_earlier_ones_alone(
    client, trace, texts, tokenizer
):
    """The two helpers are held up by chunks 3 to 6, so the build's own process maps chunk 7."""
    trace.order(127, mismatch=7, slow={"3": 2, "4": 2}, **COSTLY)
    assert rows_of(client.prepare(in_order(texts, tokenizer, 127))) == numbered_rows(2000)
    last = {each.number: each for each in trace.mapped(127)}
    assert not last[7].helper and last[7].ended < last[3].ended
    assert [last[number].mismatched for number in range(40)] == [False] * 7 + [True] * 33


def test_a_helper_goes_on_while_the_build_s_own_process_maps(client, trace, tokenizer, tmp_path):
    """Each chunk, and each result, is larger than what a socket holds."""
    path = long_rows(tmp_path, 10, 2 << 20)
    trace.order(128, slow={"2": 2}, **COSTLY)
    assert client.prepare(in_order(path, tokenizer, 128, seq_len=2 << 20)).num_rows == 10
    mapped = {each.number: each for each in trace.mapped(128)}
    assert not mapped[2].helper
    assert all(mapped[number].ended < mapped[2].ended for number in (3, 4, 5, 6))


def test_the_first_chunks_handed_out_keep_to_the_memory_that_earlier_results_call_for(
    start_server, trace, tokenizer, tmp_path
):
    """A result has 12 MB and counts twice, so a quarter of 800 MiB allows eight chunks ahead."""
    path = long_rows(tmp_path, 12, 3_000_000)
    server = start_server(env=trace.env, cores=8, max_build_memory="800MiB")
    trace.order(130, slow={"2": 1.5}, **COSTLY)
    recipe = in_order(path, tokenizer, 130, seq_len=3_000_000)
    assert calibfeed.Client(server.address).prepare(recipe).num_rows == 12
    mapped = {each.number: each for each in trace.mapped(130)}
    assert max(n for n, each in mapped.items() if each.started < mapped[2].ended) == 9


@pytest.mark.parametrize(
    ("seeds", "rows"),
    [([111], 2000), ([129], None), ([112, 113], 2000)],
    ids=["one large build", "of a whole source", "two"],
)
def test_a_small_build_passes_large_ones_on_a_server_of_one_worker(
    client, traced_server, trace, texts, tokenizer, seeds, rows
):
    client.prepare(in_order(texts, tokenizer, 114, num_samples=1))
    loads = trace.loads()
    with ThreadPoolExecutor() as threads:
        large = []
        for seed in seeds:
            trace.order(seed, sleep=1, **COSTLY)
            large.append(
                threads.submit(client.prepare, in_order(texts, tokenizer, seed, num_samples=rows))
            )
            trace.wait_for_chunks(seed, 2)
        small = client.prepare(in_order(texts, tokenizer, seeds[0] + 100, num_samples=10))
        assert not any(each.done() for each in large)
        assert trace.loads() == loads, "it ran in a copy of a worker, and loaded nothing"
        for seed in seeds:
            trace.order(seed)
        assert [rows_of(each.result()) for each in large] == [numbered_rows(2000)] * len(seeds)
    assert rows_of(small) == numbered_rows(10)
    assert bool(traced_server.events("build_set_back")) == (len(seeds) == 2)


@pytest.mark.parametrize(
    ("seed", "rows", "cost"),
    [(137, 2000, COSTLY), (138, None, COSTLY), (139, 400, {})],
    ids=["waiting for its copies", "beside its copies", "without copies"],
)
def test_a_large_build_keeps_a_small_one_waiting_for_at_most_two_chunks(
    client, trace, texts, tokenizer, seed, rows, cost
):
    """It counts the chunks that each of the large build's processes ends while the small waits."""
    client.prepare(in_order(texts, tokenizer, seed + 200, num_samples=1))
    trace.order(seed, sleep=0.7, **cost)
    with ThreadPoolExecutor() as threads:
        large = threads.submit(client.prepare, in_order(texts, tokenizer, seed, num_samples=rows))
        trace.wait_for_chunks(seed, 3)
        asked = time.time()
        small = client.prepare(in_order(texts, tokenizer, seed + 100, num_samples=10))
        trace.order(seed)
        assert rows_of(large.result()) == numbered_rows(rows or 2000)
    assert rows_of(small) == numbered_rows(10)
    mapped, (first,) = trace.mapped(seed), trace.mapped(seed + 100)
    passed = collections.Counter(each.pid for each in mapped if asked < each.ended < first.started)
    assert max(passed.values(), default=0) <= 2
    assert any(each.started > first.ended for each in mapped), "the large build had work left"
    if cost:
        assert_copies_mapped(mapped, rows)
    else:
        assert not any(each.helper for each in mapped)


@pytest.mark.parametrize(("seeds", "rows"), [((140, 141), 2000), ((115, 116), None)])
def test_two_builds_divide_the_cores(start_server, trace, texts, tokenizer, seeds, rows):
    client = calibfeed.Client(start_server(env=trace.env, cores=4, workers=1).address)
    with ThreadPoolExecutor() as threads:
        for seed in seeds:
            trace.order(seed, sleep=0.3, **COSTLY)
            threads.submit(client.prepare, in_order(texts, tokenizer, seed, num_samples=rows))
            trace.wait_for_chunks(seed, 3)
        since = time.time()
        wait_for(lambda: len(trace.mapped(seeds[1], since)) >= 4)
        widths = [most_at_once(trace.mapped(seed, since)) for seed in seeds]
        for seed in seeds:
            trace.order(seed)
    assert widths == [2, 2]
    for seed in seeds:
        assert_copies_mapped(trace.mapped(seed), rows)


def test_a_build_uses_threads_only_while_it_has_all_cores(client, trace, texts, tokenizer):
    """These builds are too small for copies, so each is mapped by its own worker."""
    calls = {}
    with ThreadPoolExecutor() as threads:
        for seed, rows in ((121, 400), (122, 200)):
            trace.order(seed, sleep=0.6)
            recipe = in_order(texts, tokenizer, seed, num_samples=rows)
            calls[rows] = threads.submit(client.prepare, recipe)
            trace.wait_for_chunks(seed, 1)
    assert all(rows_of(call.result()) == numbered_rows(rows) for rows, call in calls.items())
    client.prepare(in_order(texts, tokenizer, 123, num_samples=1))
    first, *later = (each.resting for each in trace.mapped(121))
    assert not first and any(later)
    assert [each.resting for each in trace.mapped(123)] == [False]


@pytest.mark.parametrize(("seed", "rows", "count"), [(117, 2000, 3), (131, None, 2)])
def test_a_build_that_stalls_is_killed_with_its_helpers(
    start_server, trace, texts, tokenizer, seed, rows, count
):
    server = start_server(env=trace.env, cores=2, max_stall_seconds=15)
    trace.order(seed, hang=9, **COSTLY)
    with ThreadPoolExecutor() as threads:
        recipe = in_order(texts, tokenizer, seed, num_samples=rows)
        call = threads.submit(calibfeed.Client(server.address).prepare, recipe)
        trace.wait_for_chunks(seed, 9)
        processes = descendants(server)
        with pytest.raises(calibfeed.LimitExceeded, match="--max-stall-seconds"):
            call.result()
    assert len(processes) == count
    wait_for(lambda: all(not p.is_running() or p.status() == "zombie" for p in processes), 10)
