"""The Compose file on a real Docker engine, under a project name of its own."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness.commands import run
from harness.programs import ROOT

HERE = Path(__file__).parent
REPLICAS = ("replica-1", "replica-2")
WORKERS = [f"worker-{rank}" for rank in range(4)]
COMPOSE = ["docker", "compose", "--project-name", "calibfeed-test"]
COMPOSE += ["--env-file", os.devnull, "--file", ROOT / "docker-compose.yml"]
COMPOSE += ["--file", HERE / "override.yml"]
RUN = ("run", "--rm", "--no-deps", "--no-TTY")
ENV = {"CALIBFEED_AUTH_TOKEN": "a/token#for@this:test", "COMPOSE_PROFILES": "demo,cluster"}
AT_REPLICAS = {"DEMO_SERVER": "replicas:50051"}

# The first test builds the image.
pytestmark = pytest.mark.timeout(1800)


def compose(*arguments, **variables):
    return run(*COMPOSE, *arguments, env=ENV | variables)


def events(service, name):
    lines = compose("logs", "--no-log-prefix", service).splitlines()
    entries = [json.loads(line) for line in lines if line.startswith("{")]
    return [entry for entry in entries if entry.get("event") == name]


@pytest.fixture(scope="module", autouse=True)
def stack():
    compose("down", "--volumes")  # What an interrupted run may have left.
    try:
        compose("build", "calibfeed")  # The other services' images then come from its layers.
        compose("build")
        compose("up", "--detach", "--wait", "calibfeed", *REPLICAS)
        yield
    finally:
        print(compose("logs", "--tail", "40"))
        compose("down", "--volumes", "--timeout", "1")


@pytest.mark.parametrize(("servers", "variables"), [(["calibfeed"], {}), (REPLICAS, AT_REPLICAS)])
def test_four_workers_share_one_build(servers, variables):
    with ThreadPoolExecutor(4) as pool:
        printed = pool.map(lambda worker: compose(*RUN, worker, **variables), WORKERS)
        shares, ids = zip(
            *(text.splitlines()[-1].split(" of data set ") for text in printed), strict=True
        )
    rows = [list(range(8))] * 2 + [list(range(8, 16))] * 2
    assert list(shares) == [f"rank {rank}: rows {rows[rank]}" for rank in range(4)]
    built = [event["dataset"] for name in servers for event in events(name, "build_finished")]
    assert built == list(set(ids))


def test_a_servers_defaults_follow_its_containers_limits():
    program = (
        "import os; from calibfeed_server.runtime import resources, settings\n"
        "s = settings.Settings()\n"
        "print(os.getuid(), s.workers, s.max_build_memory >> 20, resources.available_cores())"
    )
    assert compose("exec", "calibfeed", "python", "-c", program).split() == [
        "10001",
        "1",
        "1152",
        "1",
    ]


def test_a_pass_goes_on_when_its_replica_is_killed():
    program = ("--entrypoint", "python")
    code = ("-c", (HERE / "paused_rank.py").read_text())
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    env = os.environ | ENV | AT_REPLICAS
    ranks = [
        subprocess.Popen([*COMPOSE, *RUN, *program, w, *code], env=env, **pipes) for w in WORKERS
    ]
    try:
        firsts = [json.loads(rank.stdout.readline()) for rank in ranks]
        serving = {
            name: [e for e in events(name, "fetch") if e["job"] == "paused"] for name in REPLICAS
        }
        compose("kill", max(REPLICAS, key=lambda name: len(serving[name])))
        rests = [json.loads(rank.communicate("\n", timeout=300)[0]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    shares = [first + rest for first, rest in zip(firsts, rests, strict=True)]
    assert (shares[0], shares[2]) == (shares[1], shares[3])
    assert sorted(shares[0] + shares[2]) == [list(range(n, n + 64)) for n in range(64)]


def test_a_valkey_in_protected_mode_is_named_as_the_cause():
    for setting in (("protected-mode", "yes"), ("requirepass", "")):
        compose("exec", "valkey", "valkey-cli", "config", "set", *setting)
    # A new server asks Valkey as it starts.
    command = [*COMPOSE, *RUN, "--entrypoint", "timeout", "replica-1", "8", "calibfeed", "serve"]
    done = subprocess.run(
        command, env=os.environ | ENV, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert "Valkey is in protected mode" in done.stderr + done.stdout
