"""Live tables on replicas, whose parts are in the store and whose wake-ups go through Valkey."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from calibfeed import Client, InvalidRequest
from harness.live import Reading, all_numbers, numbered, open_writer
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
