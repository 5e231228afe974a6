"""Replicas that share tables through S3 and leases through Valkey."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import calibfeed
from calibfeed.transport.connection import Connection
from calibfeed.transport.routes import route_to
from calibfeed.v1 import fetch_pb2
from calibfeed_server.store.outages import QUIET_SECONDS
from harness.cluster import Relay
from harness.jobs import (
    all_of,
    frozen_worker,
    many_token_files,
    prepare_request,
    raw_stub,
    raw_upload,
    remembered_answers,
    rows_of,
    token_file,
    until_stage,
)
from harness.ports import free_ports
from harness.server import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def source(tmp_path):
    return tmp_path / "rows.jsonl"


@pytest.fixture
def rows(source):
    return token_file(source, 64, 256)


def client(server):
    return calibfeed.Client(server.address)


def keys(store, prefix):
    return {meta["path"]: meta["size"] for meta in store[1].list(prefix).collect()}


def test_two_replicas_build_once_and_a_new_one_builds_nothing(start_replica, source, rows):
    replicas = [start_replica(), start_replica()]
    with ThreadPoolExecutor(8) as pool:
        datasets = list(pool.map(lambda r: client(r).prepare(all_of(source)), replicas * 4))
    assert all(rows_of(dataset) == rows for dataset in datasets)
    assert sum(len(replica.events("build_started")) for replica in replicas) == 1

    by_recipe, by_id = start_replica(), start_replica()
    id = datasets[0].id
    assert [dataset.id for dataset in client(by_id).datasets()] == [id]
    assert rows_of(client(by_id).dataset(id[:6])) == rows
    assert rows_of(client(by_recipe).prepare(all_of(source))) == rows
    for new in (by_recipe, by_id):
        assert (new.workers(), new.events("uploaded")) == ([], [])


def test_streams_that_land_on_an_empty_replica_share_one_copy(start_replica, source, rows):
    builder, empty = start_replica(), start_replica()
    dataset = client(builder).prepare(all_of(source))
    request = fetch_pb2.FetchRequest(
        dataset_id=dataset.id, digest=dataset.digest, position={"step": 7}
    )
    with raw_stub(builder) as first, raw_stub(empty) as second:
        expected = list(first.Fetch(request))
        calls = [second.Fetch(request) for _ in range(16)]
        assert expected and all(list(call) == expected for call in calls)
    assert [event["dataset"] for event in empty.events("copied_from_store")] == [dataset.id]
    assert not empty.workers()


def test_a_loader_goes_on_at_a_replica_that_has_never_seen_its_table(start_replica, source):
    rows = token_file(source, 2048, 2048)  # More than gRPC's windows hold.
    builder = start_replica()
    id = client(builder).prepare(all_of(source)).id
    batches = iter(client(builder).dataset(id).numpy(batch_size=8))
    got = next(batches)["input_ids"].tolist()
    builder.kill()
    successor = start_replica(listen=builder.address)
    assert got + [row for batch in batches for row in batch["input_ids"].tolist()] == rows
    assert [event["step"] > 0 for event in successor.events("fetch")] == [True]
    assert not successor.workers()


def test_the_other_replica_takes_over_a_dead_builders_lease_and_upload(start_replica, source, rows):
    builder, waiter = start_replica(lease_seconds=2), start_replica(lease_seconds=2)
    worker, data = frozen_worker(builder), source.read_bytes()
    with raw_stub(builder) as one, raw_stub(waiter) as other:
        raw_upload(one, data)
        first = one.Prepare(prepare_request(data))
        until_stage(first, "building")
        second = other.Prepare(prepare_request(data))
        until_stage(second, "building elsewhere")
        time.sleep(5)
        assert not waiter.events("build_started"), "a living builder renews its lease"
        builder.kill()
        worker.kill()
        id = list(second)[-1].prepared.dataset.id
    assert rows_of(client(waiter).dataset(id)) == rows
    assert [event["dataset"] for event in waiter.events("build_finished")] == [id]
    assert not waiter.events("uploaded")


def test_a_client_fails_over_between_its_upload_and_its_prepare(start_replica, source, rows):
    first, second = start_replica(), start_replica()
    with raw_stub(first) as stub:
        raw_upload(stub, source.read_bytes())
    first.kill()
    dataset = calibfeed.Client(f"{first.address},{second.address}").prepare(all_of(source))
    assert rows_of(dataset) == rows
    assert not second.events("uploaded")


def test_gc_holds_the_store_to_a_limit_and_pins_and_removals_reach_all(
    start_replica, store, source
):
    one, other = start_replica(), start_replica()
    ids = []
    for seed in range(4):
        token_file(source, 64, 256, seed)
        ids.append(client(one).prepare(all_of(source)).id)
        time.sleep(2.1)  # The store's clock counts whole seconds.
    pinned, used, stale, newest = ids
    client(other).pin(pinned)
    rows_of(client(other).dataset(used))
    assert {d.id for d in client(one).datasets() if d.pinned} == {pinned}

    total = sum(keys(store, "tables").values()) + sum(keys(store, "uploads").values())
    three_uploads = sum(sorted(keys(store, "uploads").values())[1:])
    collected = client(other).gc(max_bytes=total - three_uploads - 1000)
    assert (collected.dataset_ids, collected.uploads) == ((stale,), 3)

    client(other).remove(newest)
    assert newest not in {dataset.id for dataset in client(one).datasets()}
    assert not (one.cache_dir / "tables" / newest).exists()

    assert client(one).gc(max_bytes=0).dataset_ids == (used,)
    assert {key.split("/")[1] for key, size in keys(store, "tables").items() if size} == {pinned}
    assert keys(store, "uploads") == {}
    assert rows_of(client(start_replica()).dataset(pinned)) == token_file(source, 64, 256, 0)


def test_a_hit_puts_a_table_back_that_the_store_has_evicted(start_replica, source, rows):
    one, other = start_replica(), start_replica()
    id = client(one).prepare(all_of(source)).id
    assert client(other).gc(max_bytes=0).dataset_ids == (id,)
    assert client(one).prepare(all_of(source)).id == id
    assert rows_of(client(other).dataset(id)) == rows
    assert len(one.events("build_started") + other.events("build_started")) == 1


def test_a_remembered_answer_puts_its_table_back_too(start_replica, tmp_path):
    rows, first = many_token_files(tmp_path / "many"), start_replica()
    recipe = all_of(tmp_path / "many", dedupe=False)
    id = client(first).prepare(recipe).id
    first.stop()
    assert remembered_answers(first.cache_dir)
    other = client(start_replica())
    other.gc(max_bytes=0)
    assert other.datasets() == []
    assert client(first.start()).prepare(recipe).cache_hit
    wait_for(other.datasets)
    assert rows_of(other.dataset(id)) == rows


@pytest.mark.parametrize("lost", ["store", "ledger"])
def test_a_client_leaves_a_replica_that_alone_has_lost_a_service(
    start_replica, s3, source, rows, lost
):
    (port,) = free_ports(1)
    cut = (
        {"env": s3.env_through(port)}
        if lost == "store"
        else {"ledger": f"redis://127.0.0.1:{port}"}
    )
    sound, cut_off = start_replica(), start_replica(**cut)
    both = calibfeed.Client(f"{sound.address},{cut_off.address}")
    route = route_to(Connection.to(f"{sound.address},{cut_off.address}").destination)
    while not route.choose().target.endswith(cut_off.address):
        route.avoid(route.choose())
    assert rows_of(both.prepare(all_of(source)), layout="dynamic", job="moved") == rows
    assert cut_off.events("refused")


def test_damaged_objects_in_the_store_are_replaced(start_replica, store, source, rows):
    id = client(start_replica()).prepare(all_of(source)).id
    for key in (*keys(store, "uploads"), *keys(store, f"tables/{id}")):
        if not key.endswith("manifest.json"):
            data = bytearray(store[1].get(key).bytes())
            data[random.Random(0).randrange(len(data))] ^= 1
            store[1].put(key, bytes(data))
    mender = start_replica()
    assert rows_of(client(mender).prepare(all_of(source))) == rows
    assert [len(mender.events(name)) for name in ("table_damaged", "uploaded")] == [1, 1]
    assert rows_of(client(start_replica()).dataset(id)) == rows


def test_a_store_of_a_newer_format_is_refused_and_left_alone(start_replica, store, source, rows):
    store[1].put("calibfeed.json", b'{"format_version": 2}')
    with pytest.raises(calibfeed.InvalidRequest, match="format version 2"):
        client(start_replica()).prepare(all_of(source))
    assert list(keys(store, None)) == ["calibfeed.json"]


@pytest.mark.parametrize("down", ["store", "ledger"])
def test_an_outage_leaves_local_tables_served(start_replica, s3, valkey_server, source, rows, down):
    relay = Relay(s3.port).up()
    env = s3.env_through(relay.port)
    replica = start_replica(env=env)
    # With so long a wait for a server, an error can only be the server's own prompt answer.
    patient = calibfeed.Client(replica.address, timeout=3600)
    dataset = patient.prepare(all_of(source))
    needing = [lambda: patient.prepare(all_of(source, seq_len=9))]
    if down == "store":
        needing += [patient.datasets, patient.gc, lambda: patient.pin(dataset.id)]
        relay.down()
    else:
        hasty = calibfeed.Client(replica.address, timeout=5).dataset(dataset.id)
        needing += [lambda: rows_of(hasty, layout="dynamic", job="during")]  # This one waits.
        valkey_server.kill()

    for restart in (False, True):
        if restart:
            replica.stop()
            replica.start()
        assert rows_of(patient.prepare(all_of(source)), layout="strided") == rows
        assert rows_of(patient.dataset(dataset.id)) == rows
        for call in needing:
            with pytest.raises(calibfeed.Unavailable, match=r"cannot (reach s3|use its --ledger)"):
                call()

    relay.up() if down == "store" else valkey_server.start()
    time.sleep(QUIET_SECONDS)
    assert rows_of(patient.prepare(all_of(source, seq_len=9))) == [row[:9] for row in rows]
    assert rows_of(dataset, layout="dynamic", job="after") == rows
    assert env["AWS_SECRET_ACCESS_KEY"] not in replica.log()
    relay.down()


def test_a_dynamic_pass_waits_out_a_restart_of_valkey(start_replica, valkey_server, source, rows):
    replica = start_replica()
    dataset = client(replica).prepare(all_of(source))
    batches = iter(dataset.numpy(layout="dynamic", job="restarted", prefetch=0))
    got = next(batches)["input_ids"].tolist()
    valkey_server.kill()
    with ThreadPoolExecutor() as pool:
        rest = pool.submit(list, batches)
        wait_for(lambda: rest.done() or len(replica.events("refused")) > 2)
        valkey_server.start()
        assert got + [row for batch in rest.result() for row in batch["input_ids"].tolist()] == rows


def test_uploads_leave_the_store_with_their_table_or_by_age(start_replica, store, source, rows):
    calls = client(start_replica())
    calls.remove(calls.prepare(all_of(source)), uploads=True)
    assert keys(store, "uploads") == {}
    id = calls.prepare(all_of(source)).id
    assert len(keys(store, "uploads")) == 1
    expiring = client(start_replica(upload_seconds=0.001))
    expiring.gc()
    assert keys(store, "uploads") == {}
    assert rows_of(expiring.dataset(id)) == rows


def test_a_wiped_ledger_fails_its_jobs_loudly(start_replica, valkey_server, source, rows):
    dataset = client(start_replica()).prepare(all_of(source))
    batches = iter(dataset.numpy(layout="dynamic", job="wiped"))
    got = next(batches)["input_ids"].tolist()
    valkey_server.wipe()
    with pytest.raises(calibfeed.NotFound, match="ledger was lost"):
        for batch in batches:
            got += batch["input_ids"].tolist()
    assert got == rows[: len(got)]
