"""Several addresses, one name for many, and replicas that fail."""

import collections
import concurrent.futures
import itertools
import signal

import grpc
import pytest

import calibfeed
from calibfeed.prepare import conversation
from calibfeed.transport import routes
from harness.jobs import all_of, token_file
from harness.ports import free_ports, vacant_address
from harness.words import served_rows, word_rows, write_words

ROWS = word_rows(2, 4)


def after_upload(monkeypatch, action):
    """Runs `action` once, between the first upload and the Prepare that follows it."""
    pending, real = [action], conversation.upload

    def upload(*arguments):
        real(*arguments)
        while pending:
            pending.pop()()

    monkeypatch.setattr(conversation, "upload", upload)


def test_processes_spread_and_only_a_new_replicas_share_of_them_moves(dns, monkeypatch):
    monkeypatch.setattr(routes, "LOOK_UP_SECONDS", 0)
    processes = [routes.Route(routes.Destination(("replicas.test:1",))) for _ in range(900)]
    dns += ["127.0.0.1", "127.0.0.2"]
    before = [route.choose().target for route in processes]
    dns.append("127.0.0.3")
    after = [route.choose().target for route in processes]
    # Each bound is more than seven standard deviations from the mean.
    assert all(340 < count < 560 for count in collections.Counter(before).values())
    assert all(200 < count < 400 for count in collections.Counter(after).values())
    assert {new for old, new in zip(before, after, strict=True) if old != new} == {
        "ipv4:127.0.0.3:1"
    }


def test_a_replica_that_failed_gets_its_processes_back_in_time(monkeypatch):
    route = routes.Route(routes.Destination(("127.0.0.1:1", "127.0.0.1:2")))
    own = route.choose()
    route.avoid(own)
    assert route.choose() != own
    monkeypatch.setattr(routes, "AVOIDED_SECONDS", 0)
    assert route.choose() == own


def test_dead_addresses_cost_no_waiting(server):
    with vacant_address() as one, vacant_address() as two:
        for order in itertools.permutations([one, two, server.address]):
            assert calibfeed.Client(",".join(order), timeout=0).presets()


@pytest.mark.slow
def test_a_name_is_looked_up_again_when_its_replica_dies(start_server, dns):
    first = start_server()
    port = first.address.split(":")[1]
    dns.append("127.0.0.1")
    client = calibfeed.Client(f"replicas.test:{port}")
    assert client.datasets() == []
    start_server(listen=f"127.0.0.2:{port}")
    dns[:] = ["127.0.0.2"]
    first.kill()
    assert client.datasets() == []


@pytest.mark.slow
@pytest.mark.parametrize("shared", [True, False])
def test_a_replica_dies_between_an_upload_and_its_prepare(
    start_server, recipe, tmp_path, monkeypatch, shared
):
    servers = [start_server(cache_dir=tmp_path / "cache" if shared else None) for _ in range(2)]
    after_upload(monkeypatch, lambda: [one.kill() for one in servers if one.events("uploaded")])
    client = calibfeed.Client(",".join(server.address for server in servers))
    assert served_rows(client.prepare(recipe(write_words(tmp_path / "a.jsonl", ROWS)))) == ROWS
    (survivor,) = [server for server in servers if server.process.poll() is None]
    assert len(survivor.events("uploaded")) == (0 if shared else 3)


@pytest.mark.slow
@pytest.mark.parametrize("shared", [True, False])
def test_a_loader_carries_on_at_another_replica(start_server, recipe, tmp_path, shared):
    servers = [start_server(cache_dir=tmp_path / "cache" if shared else None) for _ in range(2)]
    client = calibfeed.Client(",".join(server.address for server in servers))
    dataset = client.prepare(recipe(write_words(tmp_path / "a.jsonl", ROWS)))
    survivor, builder = sorted(servers, key=lambda server: len(server.events("build_started")))
    builder.kill()
    assert served_rows(dataset) == ROWS
    assert len(survivor.events("build_started")) == (0 if shared else 1)


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_stream_goes_on_at_another_replica(server, client, start_server, tmp_path, how):
    # Far more than gRPC buffers, so that the stream is still open when its replica goes.
    rows = token_file(tmp_path / "a.jsonl", rows=4096, length=2048)
    id = client.prepare(all_of(tmp_path / "a.jsonl")).id
    flags = {"cache_dir": server.cache_dir, "log_level": "debug", "drain_seconds": 0}
    replicas = [start_server(**flags) for _ in range(2)]
    dataset = calibfeed.Client(",".join(one.address for one in replicas)).dataset(id)
    batches = iter(dataset.numpy(batch_size=64, prefetch=0))
    received = next(batches)["input_ids"].tolist()
    other, serving = sorted(replicas, key=lambda one: len(one.events("fetch")))
    serving.stop(how)
    received += [row for batch in batches for row in batch["input_ids"].tolist()]
    assert received == rows
    assert other.events("fetch")


def test_an_upload_that_is_lost_before_its_build_is_sent_again(
    server, client, recipe, tmp_path, monkeypatch
):
    def lose():
        (server.cache_dir / "uploads" / uploads()[-1]).unlink()

    def uploads():
        return [event["digest"] for event in server.events("uploaded")]

    after_upload(monkeypatch, lose)
    rows = word_rows(880, 4)
    assert served_rows(client.prepare(recipe(write_words(tmp_path / "a.jsonl", rows)))) == rows
    assert uploads().count(uploads()[-1]) == 2


class Dealer(grpc.GenericRpcHandler):
    """A proxy that gives each call to the next replica."""

    def __init__(self, channels):
        self.turns = itertools.cycle(channels)

    def service(self, details):
        call = next(self.turns).stream_stream(details.method)
        return grpc.stream_stream_rpc_method_handler(lambda requests, _: call(requests))


@pytest.mark.slow
def test_uploads_converge_behind_a_proxy_that_deals_out_calls(start_server, recipe, tmp_path):
    servers = [start_server() for _ in range(2)]
    channels = [
        grpc.insecure_channel(one.address, [("grpc.enable_http_proxy", 0)]) for one in servers
    ]
    proxy = grpc.server(concurrent.futures.ThreadPoolExecutor(8), [Dealer(channels)])
    port = proxy.add_insecure_port(f"127.0.0.1:{free_ports(1)[0]}")
    proxy.start()
    try:
        wanted = recipe(write_words(tmp_path / "a.jsonl", ROWS))
        assert calibfeed.Client(f"127.0.0.1:{port}").prepare(wanted).num_rows == 4
    finally:
        proxy.stop(0).wait()
        for channel in channels:
            channel.close()


def test_replicas_without_a_common_ledger_fail_a_dynamic_job(start_server, tmp_path):
    token_file(tmp_path / "rows.jsonl")
    recipe, replicas = all_of(tmp_path / "rows.jsonl"), [start_server(), start_server()]
    for replica in replicas:
        calibfeed.Client(replica.address).prepare(recipe)
    dataset = calibfeed.Client(",".join(each.address for each in replicas)).prepare(recipe)
    with pytest.raises(calibfeed.NotFound, match="replicas need one --ledger"):
        list(dataset.numpy(layout="dynamic", job="apart"))
