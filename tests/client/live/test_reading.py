"""Loaders on a table that grows."""

import itertools
import json
import uuid

import numpy as np
import pytest

from calibfeed import InvalidRequest, NotFound
from harness.live import Reading, all_numbers, numbered, numbers, open_writer


def dynamic(**options):
    return {"layout": "dynamic", "job": uuid.uuid4().hex, **options}


def test_strided_ranks_get_batches_as_they_fill_and_a_short_one_at_the_seal(any_client):
    writer = open_writer(any_client)
    plan = {"layout": "strided", "batch_size": 2, "dp_size": 2}
    table = any_client.dataset(writer.name)
    first, second = (Reading(table.loader(dp_rank=rank, **plan)) for rank in range(2))
    writer.put(numbered(0, 3))
    assert first.next() == [0, 2]
    writer.put(numbered(3, 5))
    assert second.next() == [1, 3]
    writer.put(numbered(5, 9))
    assert (first.next(), second.next()) == ([4, 6], [5, 7])
    writer.seal()
    assert (first.rest(), second.rest()) == ([[8]], [])
    for late in (table, any_client.dataset(writer.name)):
        assert all_numbers(late.numpy(dp_rank=0, **plan)) == [[0, 2], [4, 6], [8]]


@pytest.mark.parametrize(
    ("tail", "batches", "repeats"), [("drop", [[1, 3]], 0), ("pad", [[1, 3], [5, 0]], 1)]
)
def test_a_tail_is_settled_at_the_seal(client, tail, batches, repeats):
    writer = open_writer(client)
    plan = {"layout": "strided", "batch_size": 2, "dp_size": 2, "dp_rank": 1, "tail": tail}
    loader = client.dataset(writer.name).numpy(extra_columns=["row_id", "is_repeat"], **plan)
    for start, stop in ((0, 3), (3, 7)):
        writer.put(numbered(start, stop))
    reading = iter(loader)
    got = [next(reading)]
    writer.seal()
    got += reading
    assert all_numbers(got) == [batch["row_id"].tolist() for batch in got] == batches
    assert sum(batch["is_repeat"].sum() for batch in got) == repeats


def test_dynamic_groups_share_the_rows_and_late_ranks_get_their_group_s(any_client):
    writer, plan = open_writer(any_client), dynamic(batch_size=2, dp_size=2)
    table = any_client.dataset(writer.name)
    readers = [Reading(table.numpy(dp_rank=rank, **plan)) for rank in (0, 0, 1, 1)]
    for start in range(0, 45, 3):
        writer.put(numbered(start, start + 3))
    sealed = writer.seal()
    a, a_again, b, b_again = (reader.rest() for reader in readers)
    assert (a, b) == (a_again, b_again)
    assert sorted(a + b) == [list(range(at, min(at + 2, 45))) for at in range(0, 45, 2)]
    for late in (table, sealed):
        assert [all_numbers(late.numpy(dp_rank=rank, **plan)) for rank in (0, 1)] == [a, b]


def test_a_dynamic_reader_is_served_before_the_seal_and_joins_a_job_that_began_after(client):
    writer = open_writer(client)
    table = client.dataset(writer.name)
    early = Reading(table.numpy(**dynamic(batch_size=2)))
    writer.put(numbered(0, 3))
    assert early.next() == [0, 1]
    writer.put(numbered(3, 5))
    assert early.next() == [2, 3]
    sealed, plan = writer.seal(), dynamic(batch_size=2, dp_size=2, prefetch=0)
    assert early.rest() == [[4]]
    assert numbers(next(iter(sealed.numpy(dp_rank=0, **plan)))) == [0, 1]
    assert all_numbers(table.numpy(dp_rank=1, **plan)) == [[2, 3], [4]]
    with pytest.raises(InvalidRequest, match="batch_size is 2 in the job and 3 here"):
        list(table.numpy(dp_rank=1, **plan | {"batch_size": 3}))
    other = open_writer(client)
    other.put(numbered(0, 2))
    with pytest.raises(InvalidRequest, match="runs with other parameters"):
        list(client.dataset(other.name).numpy(dp_rank=1, **plan))


@pytest.mark.parametrize("layout", ["strided", "dynamic"])
def test_a_state_resumes_before_and_after_the_seal(client, layout):
    writer = open_writer(client)
    plan = {"batch_size": 2} | (dynamic() if layout == "dynamic" else {"layout": layout})
    table = client.dataset(writer.name)
    writer.put(numbered(0, 4))

    def go_on(source, state, count):
        loader = source.numpy(**plan)
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)))
        batches = iter(loader)
        return [numbers(next(batches)) for _ in range(count)], loader.state_dict()

    got, state = go_on(table, None, 2)
    writer.put(numbered(4, 9))
    more, state = go_on(table, state, 1)
    sealed = writer.seal()
    after, state = go_on(sealed, state, 1)
    assert got + more + after + go_on(table, state, 1)[0] == [[0, 1], [2, 3], [4, 5], [6, 7], [8]]


def test_a_strided_state_resumes_at_another_size_even_ahead_of_the_rows(client):
    writer = open_writer(client)
    writer.put(numbered(0, 1))
    loader = client.dataset(writer.name).numpy(layout="strided", dp_size=4, dp_rank=0)
    next(iter(loader))
    state = loader.state_dict()
    resumed = client.dataset(writer.name).numpy(layout="strided")
    resumed.load_state_dict(state)
    reading = Reading(resumed)
    writer.put(numbered(1, 6))
    writer.seal()
    assert reading.rest() == [[4], [5]]
    with pytest.raises(InvalidRequest, match="another data set"):
        client.dataset(open_writer(client).name).numpy(layout="strided").load_state_dict(state)


@pytest.mark.parametrize(
    "plan",
    [
        {},
        {"layout": "balanced"},
        {"layout": "strided", "order": "shuffled"},
        dynamic(order="longest_first"),
    ],
    ids=["contiguous", "balanced", "shuffled", "longest_first"],
)
def test_a_plan_that_needs_the_row_count_is_refused_until_the_seal(client, plan):
    writer = open_writer(client)
    writer.put(numbered(0, 3))
    table = client.dataset(writer.name)
    with pytest.raises(InvalidRequest, match="needs the table's row count"):
        table.numpy(**plan)
    with pytest.raises(TypeError, match="more rows may yet be put"):
        len(table.numpy(layout="strided"))
    writer.seal()
    assert sorted(all_numbers(table.numpy(**plan))) == [[0], [1], [2]]


def test_a_waiting_reader_is_told_when_the_table_is_removed(client, server):
    writer = open_writer(client)
    reading = Reading(client.dataset(writer.name).numpy(layout="strided"))
    writer.put(numbered(0, 1))
    assert reading.next() == [0]
    assert client.remove(writer.name).names == [writer.name]
    with pytest.raises(NotFound, match="has been removed"):
        reading.next()
    assert not list((server.cache_dir / "live").rglob(f"{writer.id}*"))
    assert open_writer(client, writer.name).id != writer.id


@pytest.mark.filterwarnings("ignore:Padding is")
def test_batches_across_parts_of_both_kinds_are_those_of_the_sealed_table(client):
    rng, writer = np.random.default_rng(0), open_writer(client, seq_len=9)
    # A worker makes the first put, and the one with a row to cut. The others are stored bare.
    lengths = [[9] * 256, [3, 9, 1], [2, 12], [5], [4, 4, 8]]
    rows = [[rng.integers(0, 49_152, n) for n in each] for each in lengths]
    for each in rows:
        writer.put([{"input_ids": row} for row in each])
    options = {"layout": "strided", "batch_size": 11, "dp_rank": 1, "dp_size": 2}
    options["extra_columns"] = ["row_id", "position_ids"]
    live = list(itertools.islice(client.dataset(writer.name).numpy(**options), 12))
    served = [
        ids[mask == 1].tolist()
        for batch in live
        for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
    ]
    assert served == [row[:9].tolist() for each in rows for row in each][1::2]
    np.testing.assert_equal(live, list(writer.seal().numpy(**options)))
