"""The release and today's code at work together."""

import pytest

from calibfeed import Client
from harness import live
from harness.shares import dynamic, flat, numbered_rows, numbers, prepare


@pytest.mark.parametrize("ledger", ["sqlite", "valkey"])
def test_both_servers_take_turns_in_one_job(release, start_server, tmp_path, request, ledger):
    shared = {"ledger": request.getfixturevalue("valkey_server").url} if ledger == "valkey" else {}
    new = start_server(**shared)
    old = release.server(tmp_path / "old", cache_dir=new.cache_dir, **shared)
    try:
        id, plan = prepare(new, numbered_rows([4] * 300)).id, dynamic(prefetch=0)
        loaders = [Client(each.address).dataset(id).numpy(**plan) for each in (new, old)]
        got, states = [], []
        for turn, count in enumerate([2, 2, 290, 3, 3]):  # The third passes the tokens kept.
            loader = loaders[turn % 2]
            if states:
                loader.load_state_dict(states[-1])
            batches = iter(loader)
            got += flat(numbers(next(batches) for _ in range(count)))
            states.append(loader.state_dict())
        assert got == list(range(300))
        for loader in loaders:
            loader.load_state_dict(states[0])
            assert numbers([next(iter(loader))]) == [[2]]
    finally:
        old.stop()


def test_the_old_client_is_not_disturbed_by_heartbeats(release, written, start_server):
    server = start_server(heartbeat_seconds=0.001)
    for _ in range(2):  # A build, and then a cache hit.
        tables = release.call("prepare", server.address, {"text": written.recipes["text"]})
        assert tables["text"]["content"] == written.tables["text"]["content"]
    assert len(server.events("build_started")) == 1


def test_the_old_server_s_gc_leaves_a_live_table_alone(release, start_server, tmp_path):
    new = start_server()
    writer = live.open_writer(Client(new.address))
    writer.put(live.numbered(0, 2))
    old = release.server(tmp_path / "old", cache_dir=new.cache_dir)
    try:
        Client(old.address).gc(max_bytes=0)
        writer.put(live.numbered(2, 3))
        id = writer.seal().id
        assert Client(old.address).gc(max_bytes=0).dataset_ids == ()
        assert live.all_numbers(Client(old.address).dataset(id).numpy()) == [[0], [1], [2]]
    finally:
        old.stop()
