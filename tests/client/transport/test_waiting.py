"""How long a client waits for a server, and for what it does not."""

import concurrent.futures
import os
import subprocess
import sys
import types

import grpc
import pytest

import calibfeed
from calibfeed.transport import addresses, retries
from calibfeed.transport.connection import Connection
from calibfeed.v1.dataset_pb2 import ListPresetsRequest
from harness.ports import bound_socket, vacant_address
from harness.server import Server, wait_for


@pytest.fixture
def refused(monkeypatch):
    """A real refusal, its address, and a clock that the test moves."""
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(retries, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    with vacant_address() as address:
        with Connection.to(address).stub() as stub, pytest.raises(grpc.RpcError) as raised:
            stub.ListPresets(ListPresetsRequest())
        yield raised.value, address, clock


@pytest.mark.parametrize(
    ("timeout", "variable", "reached", "seconds"),
    [(None, "", False, 10), (None, "", True, 120), (7, "3", True, 7), (None, "3", False, 3)],
)
def test_the_deadline(refused, monkeypatch, timeout, variable, reached, seconds):
    error, address, clock = refused
    monkeypatch.setenv("CALIBFEED_TIMEOUT", variable)
    retrier = Connection.to(address, timeout=timeout).retrier()
    if reached:
        retrier.succeeded()
        clock.now += 86_400  # A build or a consumer's pause does not count.
    with pytest.raises(calibfeed.Unavailable, match=f"gave up after {seconds} s"):
        start = clock.now
        for _ in range(10_000):
            clock.now += retrier.failed(error)
    assert clock.now - start == pytest.approx(seconds)


def test_a_worker_may_start_before_its_server(tmp_path, caplog):
    server = Server(tmp_path)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        listing = pool.submit(calibfeed.Client(server.address, timeout=120).datasets)
        wait_for(lambda: "Waiting" in caplog.text)
        server.start()
        try:
            assert listing.result() == []
        finally:
            server.kill()


def test_a_port_that_accepts_and_never_answers_does_not_hang_the_client():
    with bound_socket() as silent:
        silent.listen()
        with pytest.raises(calibfeed.Unavailable, match="Could not reach"):
            calibfeed.Client(f"127.0.0.1:{silent.getsockname()[1]}", timeout=0).datasets()


@pytest.mark.slow
def test_the_timeout_does_not_bound_a_build(start_server, recipe):
    source = calibfeed.Source(rows=["w2 w3"])
    assert calibfeed.Client(start_server().address, timeout=0).prepare(recipe(source)).num_rows == 1


@pytest.mark.slow
def test_a_server_that_is_killed_during_the_build_is_asked_again(start_server, recipe):
    server = start_server()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        # The build cannot finish, since its worker is stopped as soon as it exists.
        wanted = recipe(calibfeed.Source(rows=["w2 w3"]))
        preparing = pool.submit(calibfeed.Client(server.address).prepare, wanted)
        (worker, *_) = wait_for(server.workers)
        worker.suspend()
        wait_for(lambda: len(server.events("uploaded")) == 3)
        server.kill()
        worker.kill()
        server.start()
        assert not preparing.result().cache_hit


def test_proxy_variables_do_not_capture_loopback(server):
    script = "import calibfeed, sys; calibfeed.Client(sys.argv[1], timeout=20).presets()"
    with vacant_address() as proxy:
        env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        env |= dict.fromkeys(("grpc_proxy", "https_proxy", "http_proxy"), f"http://{proxy}")
        subprocess.run([sys.executable, "-c", script, server.address], env=env, check=True)


@pytest.mark.parametrize(
    ("no_proxy", "proxied"), [("", True), (".test", False), ("calib.test", False), ("b.test", True)]
)
def test_other_hosts_use_the_proxy_unless_exempt(monkeypatch, no_proxy, proxied):
    monkeypatch.setenv("https_proxy", "http://proxy.test:3128")
    monkeypatch.setenv("no_proxy", no_proxy)
    found = [(0, 0, 0, "", ("192.0.2.1", 1))]
    monkeypatch.setattr(addresses.socket, "getaddrinfo", lambda *_, **__: found)
    assert [replica.proxied for replica in addresses.look_up("calib.test:1")] == [proxied]
