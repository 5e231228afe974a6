"""Live tables on replicas, whose parts are in the store and whose wake-ups go through Valkey."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from calibfeed import Client, InvalidRequest, LimitExceeded, Unavailable
from calibfeed_server.store.digests import json_digest
from harness.dying import dying, kill_during
from harness.live import Reading, all_numbers, ids_of, large_puts, numbered, numbers, open_writer
from harness.server import wait_for
from harness.words import word_tokenizer


def test_replicas_share_a_live_table_through_kills_and_a_lost_ledger(
    start_replica, valkey_server, tmp_path
):
    # With such a heartbeat, only a wake-up can bring a reader another replica's rows.
    first, second = (start_replica(heartbeat_seconds=3600) for _ in range(2))
    a, b = Client(first.address), Client(second.address)
    both = Client(f"{first.address},{second.address}", timeout=120)
    writers = [open_writer(a, "rollouts", tokenizer=word_tokenizer(tmp_path)), b.writer("rollouts")]
    table = b.dataset("rollouts")
    strided = Reading(table.numpy(layout="strided"))
    writers[0].put(numbered(0, 1), key="first")
    assert strided.next() == [0]

    plan = {"layout": "dynamic", "job": "pass", "batch_size": 2, "dp_size": 2}
    groups = [Reading(c.dataset("rollouts").numpy(dp_rank=0, **plan)) for c in (a, b)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: writers[n % 2].put(numbered(n, n + 1), key=str(n)), range(1, 12)))
    order = [0] + [strided.next()[0] for _ in range(11)]
    assert sorted(order) == list(range(12))
    for group in groups:
        assert [number for _ in range(6) for number in group.next()] == order

    first.kill()
    valkey_server.wipe()
    assert b.gc(max_bytes=0).dataset_ids == ()
    writer = both.writer("rollouts")
    assert writer.put(numbered(50, 51), key="first").repeated
    assert writer.put(["w112"]).first_row == 12

    fresh = Client(start_replica().address)
    assert fresh.writer("rollouts").keys() == writer.keys()
    sealed = fresh.writer("rollouts").seal()
    assert strided.rest() == [[12]]
    with pytest.raises(InvalidRequest, match="is sealed"):
        writer.put(numbered(13, 14))
    assert b.gc(max_bytes=0).dataset_ids == ()
    assert b.dataset("rollouts").id == sealed.id
    assert all_numbers(b.dataset("rollouts").numpy(batch_size=13)) == [[*order, 12]]
    assert b.remove("rollouts").names == ["rollouts"]
    assert fresh.datasets() == []


def test_replicas_that_open_one_name_together_share_the_table_to_its_seal(start_replica, tmp_path):
    clients, words = [Client(start_replica().address) for _ in range(2)], word_tokenizer(tmp_path)
    with ThreadPoolExecutor(2) as pool:
        writers = list(pool.map(lambda c: open_writer(c, "rollouts", tokenizer=words), clients))
    assert [each.id for each in clients[0].datasets()] == [writers[0].id] == [writers[1].id]
    plan = {"layout": "dynamic", "job": "pass", "batch_size": 2}
    early, late = (client.dataset("rollouts").numpy(**plan) for client in clients)
    reading = Reading(early)
    writers[1].put(numbered(0, 3))
    assert reading.next() == [0, 1]
    writers[1].seal()
    assert reading.rest() == [[2]]
    assert all_numbers(late) == [[0, 1], [2]]


def test_a_replica_that_dies_in_a_put_of_ids_or_in_the_seal_loses_nothing(
    start_replica, s3, tmp_path
):
    hook, puts = tmp_path / "hook", large_puts(4)
    victim = start_replica(env=s3.env | dying(hook, "store.live.history", "History.add"))
    other = Client(start_replica().address)
    hasty = open_writer(Client(victim.address, timeout=0), tokenizer=word_tokenizer(tmp_path))
    for put in puts[:2]:
        hasty.put(put)
    kill_during(victim, hook, lambda: hasty.put(puts[2], key="unanswered"))

    writer = other.writer(hasty.name)
    assert writer.put(puts[2], key="unanswered").repeated
    assert writer.put(puts[3]).first_row == 3 * 64
    live = other.dataset(writer.name).numpy(layout="strided", batch_size=64)
    np.testing.assert_equal(ids_of(itertools.islice(live, 4)), puts)

    Client(victim.address, timeout=120).datasets()  # The client is connected again.
    kill_during(victim, hook, hasty.seal)
    np.testing.assert_equal(ids_of(writer.seal().numpy(batch_size=64)), puts)


def test_a_put_past_the_size_limit_is_refused_by_each_replica_and_loses_nothing(
    start_replica, tmp_path
):
    def wide(start, stop):
        """Rows of 8 KB. With what each put adds, the limit has room for 12 and not for 14."""
        return [{"input_ids": [100 + number] * 2000} for number in range(start, stop)]

    a, b = (Client(start_replica(max_table_bytes="108KB").address) for _ in range(2))
    writers = [open_writer(a, "rollouts", tokenizer=word_tokenizer(tmp_path)), b.writer("rollouts")]
    reading = Reading(a.dataset("rollouts").numpy(layout="strided"))
    writers[0].put(wide(0, 7), key="first")
    for writer in reversed(writers):  # First the replica that has not seen those rows.
        with pytest.raises(LimitExceeded, match="--max-table-bytes"):
            writer.put(wide(50, 57), key="again")
        assert list(writer.keys()) == ["first"]
    assert writers[1].put(wide(7, 9), key="again").first_row == 7

    # Either of these puts would fit, but not both.
    with ThreadPoolExecutor(2) as pool:
        puts = [pool.submit(writer.put, wide(9, 12)) for writer in writers]
    assert {type(put.exception()) for put in puts} == {type(None), LimitExceeded}
    assert writers[1].put(wide(0, 7), key="first").repeated  # A full table still answers a retry.
    sealed = writers[1].seal()
    assert reading.rest() == all_numbers(sealed.numpy()) == [[number] for number in range(12)]


def backdate(store, id, seconds):
    """Makes an open table older, for the replicas that have not read it yet."""
    opened = json.loads(bytes(store[1].get(key := f"live/open/{id}").bytes()))
    del opened["checksum"]
    opened["terms"]["created"] -= seconds
    store[1].put(key, json.dumps({**opened, "checksum": json_digest(opened)}).encode())


def test_a_put_through_another_replica_restarts_the_idle_clock(start_replica, store, tmp_path):
    first, second = start_replica(), start_replica(live_idle_seconds=3600, heartbeat_seconds=0.05)
    writer = open_writer(Client(first.address), "rollouts", tokenizer=word_tokenizer(tmp_path))
    backdate(store, writer.id, 7200)
    table = Client(second.address).dataset("rollouts")
    with pytest.raises(Unavailable, match=r"Nobody has written .* for 3600 s"):
        Reading(table.numpy(layout="strided")).next()

    writer.put(numbered(0, 1))
    reading = Reading(table.numpy(layout="strided"))
    assert reading.next() == [0]
    # A reader that calls again has waited a whole heartbeat without the error.
    calls = len(second.events("fetch"))
    wait_for(lambda: len(second.events("fetch")) >= calls + 2, 30)
    writer.put(numbered(1, 2))
    writer.seal()
    assert reading.rest() == [[1]]


def test_readers_of_an_idle_table_get_an_error_and_its_rows_stay(start_replica, tmp_path):
    a, b = (Client(start_replica(live_idle_seconds=0.1).address) for _ in range(2))
    writer = open_writer(a, "rollouts", tokenizer=word_tokenizer(tmp_path))
    writer.put(numbered(0, 3))
    for client, job in ((b, "one"), (a, "two")):
        for plan in ({"layout": "strided"}, {"layout": "dynamic", "job": job}):
            reading = Reading(client.dataset("rollouts").numpy(batch_size=2, **plan))
            assert reading.next() == [0, 1]
            with pytest.raises(Unavailable, match=r"Nobody has written .* Its 3 rows stay"):
                reading.next()
    assert b.gc(max_bytes=0).dataset_ids == ()
    assert b.writer("rollouts").put(numbered(3, 4)).first_row == 3
    assert all_numbers(writer.seal().numpy(batch_size=4)) == [[0, 1, 2, 3]]


@pytest.mark.parametrize(
    "plan",
    [{"layout": "strided"}, {"layout": "dynamic", "job": "pass"}],
    ids=["strided", "dynamic"],
)
def test_a_state_resumes_on_another_replica_before_and_after_the_seal(
    start_replica, tmp_path, plan
):
    def go_on(table, state):
        """The next batch of a new loader, and its state after that."""
        loader = table.numpy(batch_size=2, **plan)
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)))
        got.append(numbers(next(iter(loader))))
        return loader.state_dict()

    first, second, third = (start_replica() for _ in range(3))
    a, b, c = (Client(replica.address) for replica in (first, second, third))
    open_writer(a, "rollouts", tokenizer=word_tokenizer(tmp_path)).put(numbered(0, 5))
    got = []
    state = go_on(a.dataset("rollouts"), None)
    first.kill()

    live, writer = b.dataset("rollouts"), b.writer("rollouts")
    state = go_on(live, state)
    writer.put(numbered(5, 7))
    sealed = writer.seal()
    state = go_on(c.dataset(sealed.id), state)  # This replica never saw the table open.
    go_on(live, state)
    assert got == [[0, 1], [2, 3], [4, 5], [6]]
