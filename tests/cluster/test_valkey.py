"""The ledger through a failover, over TLS, and on a cluster. Each Valkey is a real one."""

import asyncio
import contextlib

import pytest
import valkey

from calibfeed import InvalidRequest, Unavailable
from calibfeed_server.builds.leases import ValkeyLeases
from calibfeed_server.runtime.failures import BriefOutage
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.serving.ledger.claims import Ask, Terms
from calibfeed_server.serving.ledger.valkey_ledger import ValkeyLedger
from calibfeed_server.store.replicated import valkey_link
from harness.certificates import make_certificates
from harness.cluster import Relay, ValkeyServer
from harness.ports import free_ports

pytestmark = pytest.mark.slow

TERMS = Terms(dataset_id="ab", digest="cd", dp_size=1, batch_size=1, order="stored", batches=9)


@pytest.fixture
def start_valkey(tmp_path_factory):
    """Gives a server and a client of it."""
    with contextlib.ExitStack() as stack:

        def start(*options):
            server = ValkeyServer(tmp_path_factory.mktemp("valkey"), *options).start()
            stack.callback(server.kill)
            return server, stack.enter_context(valkey.Valkey.from_url(server.url))

        yield start


def ask(step=0, token=""):
    return Ask(job="j", task="t", epoch=0, dp_rank=0, step=step, count=1, terms=TERMS, token=token)


def first_claim(url, password=None):
    async def claim():
        ledger = ValkeyLedger(valkey_link.connect(url, password), Settings())
        try:
            return (await ledger.claim(ask())).batches
        finally:
            await ledger.close()

    return asyncio.run(claim())


@pytest.mark.parametrize("first_call", ["claim", "lease", "remove"])
def test_the_first_call_after_a_failover_goes_to_the_new_primary(start_valkey, first_call):
    old, old_client = start_valkey("--repl-diskless-sync-delay", 0)
    new, new_client = start_valkey("--replicaof", "127.0.0.1", old.port)
    address = Relay(old.port).up()  # As a DNS name does, it moves only new connections.
    url = f"redis://127.0.0.1:{address.port}"

    async def scenario():
        client = valkey_link.connect(url)
        ledger, other = (ValkeyLedger(c, Settings()) for c in (client, valkey_link.connect(url)))
        token = (await ledger.claim(ask())).token
        old_client.set("mark", 1)
        assert old_client.wait(1, 60_000) == 1
        new_client.replicaof("NO", "ONE")
        old_client.replicaof("127.0.0.1", *free_ports(1))  # Demoted, and not yet caught up.
        address.target_port = new.port
        token = (await other.claim(ask(1, token))).token
        if first_call == "claim":
            assert (await ledger.claim(ask(2, token))).batches == [2]
        elif first_call == "lease":
            async with ValkeyLeases(client, 10).hold("key", lambda: None):
                assert new_client.exists("calibfeed:lease:key")
        else:
            await ledger.remove("j")
            assert await other.jobs() == []
        await asyncio.gather(ledger.close(), other.close())

    try:
        asyncio.run(scenario())
    finally:
        address.down()


def test_a_password_needs_no_escaping_and_a_wrong_one_is_not_waited_for(start_valkey):
    server, client = start_valkey()
    client.config_set("requirepass", "a/b@c#d")
    assert first_claim(server.url, "a/b@c#d") == [0]
    for wrong in (None, "other"):
        with pytest.raises(Unavailable, match=r"(?i)authentication|password") as refusal:
            first_claim(server.url, wrong)
        assert not isinstance(refusal.value, BriefOutage)


def test_a_valkey_that_is_full_says_so_and_is_waited_for(start_valkey):
    server, client = start_valkey()
    client.config_set("maxclients", 1)
    with pytest.raises(BriefOutage, match="max number of clients"):
        first_claim(server.url)


def test_tls_checks_the_hosts_name(start_valkey, tmp_path):
    files, (port,) = make_certificates(tmp_path), free_ports(1)
    start_valkey(
        *("--bind", "127.0.0.1", "127.0.0.2", "--tls-port", port, "--tls-auth-clients", "no"),
        *("--tls-cert-file", files.server_cert, "--tls-key-file", files.server_key),
    )
    trusting = f"{port}?ssl_ca_certs={files.ca}"
    assert first_claim(f"rediss://127.0.0.1:{trusting}") == [0]
    with pytest.raises(Unavailable, match=r"not valid for '127\.0\.0\.2'"):
        first_claim(f"rediss://127.0.0.2:{trusting}")
    with pytest.raises(Unavailable, match="certificate verify failed"):
        first_claim(f"rediss://127.0.0.1:{port}")
    for waiver in ("ssl_check_hostname=false", "ssl_cert_reqs=none"):
        assert first_claim(f"rediss://127.0.0.2:{trusting}&{waiver}") == [0]


@pytest.mark.parametrize("has_slots", [False, True])
def test_a_cluster_is_refused_at_the_start_and_at_a_claim(start_valkey, start_server, has_slots):
    node, client = start_valkey("--cluster-enabled", "yes", "--cluster-port", *free_ports(1))
    if has_slots:
        client.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16383)
    with pytest.raises(AssertionError, match=r"Error: --ledger names a Valkey Cluster.*two keys"):
        start_server(ledger=node.url)
    with pytest.raises(InvalidRequest, match="Valkey Cluster"):
        first_claim(node.url)
