import contextlib
import tempfile
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.cluster import S3Server
from harness.hub import Hub
from harness.ray_cluster import CLIENT_PORT, HEAD, RAY_ENV, Node, Tap, require_no_network
from harness.server import Server
from harness.traced_builds import Trace, numbered_texts, write_lines, write_tokenizer


@pytest.fixture(scope="session", autouse=True)
def no_network():
    require_no_network()


@pytest.fixture(scope="session")
def site(tmp_path_factory, no_network, private_environment):
    """Two Ray nodes, S3, and a Hub for the nodes and another for servers, each with its token.

    The nodes reach S3 through a tap of their own.
    """
    folder = tmp_path_factory.mktemp("site")
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as threads:
        s3 = S3Server(tmp_path_factory.mktemp("s3"))
        s3_started = threads.submit(s3.start)
        stack.callback(lambda: s3_started.result().kill())
        site = types.SimpleNamespace(trace=Trace(folder / "trace"), s3=s3_started)
        site.nodes_hub, site.servers_hub = (stack.enter_context(Hub()) for _ in range(2))
        site.nodes_s3, site.to_ray = Tap(s3.port).up(), Tap(CLIENT_PORT).up()
        env = site.trace.env | s3.env_through(site.nodes_s3.port) | {"HF_TOKEN": "hf_of_the_nodes"}
        env |= site.nodes_hub.environment(folder / "nodes-hub")
        # Short, since Ray's sockets go there.
        sessions = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        env |= {"RAY_TMPDIR": sessions, "TMPDIR": sessions}

        def start_head():
            site.head = Node(folder, "head", env, "--head", "--include-dashboard=false")
            stack.callback(site.head.kill)
            site.head.started()

        site.start_head = start_head
        start_head()
        ports = ("--min-worker-port=12000", "--max-worker-port=12999")
        site.other = Node(folder, "other", env, f"--address={HEAD}", *ports)
        stack.callback(site.other.kill)
        site.env = RAY_ENV | site.trace.env | s3.env | {"RAY_TMPDIR": sessions}
        site.env |= site.servers_hub.environment(folder / "servers-hub")
        site.env |= {"HF_TOKEN": "hf_of_the_server"}
        site.tokenizer = write_tokenizer(folder / "tokenizer")
        site.texts = write_lines(folder / "texts.jsonl", numbered_texts(2000))
        site.other.started()
        yield site


@pytest.fixture(scope="session")
def servers(site, tmp_path_factory):
    """One that builds here, one on the head's node, and one that reaches Ray from outside."""
    flags = {"allow_url": "s3://calibfeed/", "max_record_bytes": 10_000, "cores": 2}
    on_ray = {"ray_min_seconds": 0, **flags}
    outside = {"ray_address": f"ray://127.0.0.1:{site.to_ray.port}", **on_ray}
    given = {
        "local": flags,
        "on_node": {"ray_address": HEAD, **on_ray},
        "outside": {"admin_token": "the-admins-token", **outside},
    }
    started = {
        name: Server(tmp_path_factory.mktemp(name), env=site.env, **own).start()
        for name, own in given.items()
    }
    yield types.SimpleNamespace(**started)
    for server in started.values():
        server.stop()
