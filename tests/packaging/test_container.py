"""The image's install steps, and each deployment's own commands, variables and health checks."""

import contextlib
import json
import socket

import pytest

import calibfeed
from harness.commands import run
from harness.deployments import compose_container, compose_services, pod_container
from harness.local_engine import LocalEngine, build_image, search_path
from harness.manual import write_chats
from harness.models import SMOL, reference
from harness.ports import free_ports
from harness.programs import program

pytestmark = pytest.mark.slow

TOKEN = "a-token-for-this-test"


def containers(*profiles, **variables):
    services = compose_services(*profiles, CALIBFEED_AUTH_TOKEN=TOKEN, **variables)
    return {name: compose_container(service) for name, service in services.items()}


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return build_image(tmp_path_factory.mktemp("image"))


@pytest.fixture
def engine(image, tmp_path):
    with contextlib.closing(LocalEngine(image, tmp_path)) as engine:
        yield engine


@pytest.fixture(scope="module")
def s3_address(image, tmp_path_factory):
    """The Compose file's S3 service."""
    program("weed")
    names = [f"{part}.port" for part in ("s3", "master", "volume", "filer")]
    names += [f"{name}.grpc" for name in names]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    address = f"127.0.0.1:{ports['s3.port']}"
    with contextlib.closing(LocalEngine(image, tmp_path_factory.mktemp("s3"))) as engine:
        further = [f"-{name}={port}" for name, port in ports.items()]
        local = {"127.0.0.1:8333": address}
        healthy = engine.start("s3", containers("cluster")["s3"], *further, local=local)
        engine.wait_until("s3", healthy)
        yield address


def start_valkey(engine, container):
    program("valkey-server")
    [port] = free_ports(1)
    engine.start("valkey", container, "--bind", "127.0.0.1", "--port", str(port))

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    engine.wait_until("valkey", listening)
    return f"127.0.0.1:{port}"


def assert_two_groups_share_one_build(engine, workers, servers):
    for rank, worker in enumerate(workers):
        engine.start(f"worker-{rank}", worker)
    lines = [engine.finish(f"worker-{rank}").splitlines()[-1] for rank in range(4)]
    shares, ids = zip(*(line.split(" of data set ") for line in lines), strict=True)
    rows = [list(range(8))] * 2 + [list(range(8, 16))] * 2
    assert list(shares) == [f"rank {rank}: rows {rows[rank]}" for rank in range(4)]
    assert len(set(ids)) == 1
    assert sum(engine.log(name).count('"build_finished"') for name in servers) == 1
    return ids[0]


def assert_replicas_feed_workers(engine, replicas, workers):
    addresses = [engine.start_server(name, replica)[0] for name, replica in replicas.items()]
    engine.addresses[workers[0].variables["CALIBFEED_SERVER"]] = ",".join(addresses)
    dataset_id = assert_two_groups_share_one_build(engine, workers, replicas)
    for address in addresses:
        with calibfeed.Client(address, auth_token=TOKEN) as client:
            assert len(list(client.dataset(dataset_id).numpy())) == 16


def test_the_image_has_all_its_requirements_and_no_torch(image):
    env = {"PATH": search_path(image)}
    run("pip", "check", env=env)
    names = {entry["name"] for entry in json.loads(run("pip", "list", "--format=json", env=env))}
    assert "transformers" in names
    assert "torch" not in names


def test_the_service_is_healthy_and_builds_chats_for_callers_with_its_token(engine, tmp_path):
    chats = write_chats(tmp_path / "chats.jsonl")
    recipe = calibfeed.Recipe(chats, tokenizer=SMOL, num_samples=4, shuffle=False)
    address, healthy = engine.start_server("calibfeed", containers()["calibfeed"])

    with calibfeed.Client(address) as stranger, pytest.raises(calibfeed.Unauthorized):
        stranger.prepare(recipe)
    with calibfeed.Client(address, auth_token=TOKEN) as client:
        rows = [batch["input_ids"][0].tolist() for batch in client.prepare(recipe).numpy()]
    engine.stop("calibfeed")

    assert not healthy()
    messages = [json.loads(line)["messages"] for line in chats.read_text().splitlines()[:4]]
    assert rows == reference(SMOL).apply_chat_template(messages)["input_ids"]
    assert len(list((tmp_path / "calibfeed").rglob("*.arrow"))) == 1


def test_the_kubernetes_manifests_feed_their_job(engine, s3_address):
    secret = {
        "CALIBFEED_AUTH_TOKEN": TOKEN,
        "VALKEY_PASSWORD": "a-password",
        "CALIBFEED_STORE": "s3://calibfeed/kubernetes",
        "AWS_ENDPOINT_URL": f"http://{s3_address}",
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": "calibfeed",
        "AWS_SECRET_ACCESS_KEY": TOKEN,
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    valkey = pod_container("StatefulSet", "calibfeed-valkey", secret)
    engine.addresses["calibfeed-valkey:6379"] = start_valkey(engine, valkey)
    replicas = dict.fromkeys(["pod-1", "pod-2"], pod_container("Deployment", "calibfeed", secret))
    workers = [pod_container("Job", "calibfeed-workers", secret, index) for index in range(4)]
    assert_replicas_feed_workers(engine, replicas, workers)
