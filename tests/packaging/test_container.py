"""The Dockerfile and the Compose file, without an engine: their commands run as local processes."""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys

import pytest

import calibfeed
from harness.commands import run
from harness.manual import write_chats
from harness.models import SMOL, reference
from harness.programs import ROOT, program

TOKEN = "a-token-for-this-test"


def instructions(keyword):
    """The arguments of the Dockerfile's instructions that match `keyword`, each with its own."""
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
    return re.findall(rf"^({keyword}) +(.*)$", text, re.MULTILINE)


def last(keyword):
    return instructions(keyword)[-1][1]


def compose_config(**variables):
    command = [program("docker-compose"), "--env-file", os.devnull, "config", "--format", "json"]
    env = {"PATH": os.environ["PATH"], **variables}
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)


@pytest.fixture(scope="module")
def service():
    config = compose_config(CALIBFEED_AUTH_TOKEN=TOKEN)
    assert config.returncode == 0, config.stderr
    [service] = json.loads(config.stdout)["services"].values()
    return service


@pytest.fixture(scope="module")
def image_path(tmp_path_factory):
    """The PATH of a new environment in which the Dockerfile's copies and installs have run."""
    folder = tmp_path_factory.mktemp("image")
    run(sys.executable, "-m", "venv", folder / "venv")
    path = f"{folder / 'venv' / 'bin'}{os.pathsep}{os.defpath}"
    workdir = folder / "src"
    for keyword, arguments in instructions("COPY|RUN"):
        if keyword == "COPY":
            *names, target = arguments.split()
            (workdir / target).mkdir(parents=True, exist_ok=True)
            for name in names:
                copy(ROOT / name, workdir / target)
        elif arguments.startswith("pip "):
            run("sh", "-c", arguments, cwd=workdir, env={"PATH": path})
    shutil.rmtree(workdir)
    return path


def copy(source, folder):
    if source.is_dir():
        shutil.copytree(source, folder, dirs_exist_ok=True)
    else:
        shutil.copy(source, folder)


def container_environment(service, image_path, volume):
    """The container's variables, with its volume at `volume` and its port on loopback."""
    variables = dict(pair.split("=", 1) for pair in shlex.split(last("ENV")))
    variables |= {name: value for name, value in service["environment"].items() if value}
    [mount] = service["volumes"]
    variables = {
        name: value.replace(mount["target"], str(volume)) for name, value in variables.items()
    }
    with socket.create_server(("127.0.0.1", 0)) as free:
        variables["CALIBFEED_LISTEN"] = f"127.0.0.1:{free.getsockname()[1]}"
    return os.environ | variables | {"PATH": image_path}


def test_the_image_drops_root_and_takes_its_base_as_an_argument():
    assert f"useradd --uid {int(last('USER'))} --home-dir {last('VOLUME')} " in last("RUN")
    assert int(last("USER")) != 0
    assert last("FROM") == "${BASE_IMAGE}"
    assert last("ARG").startswith("BASE_IMAGE=")


def test_the_build_context_is_what_the_dockerfile_copies():
    copied = {name for _, arguments in instructions("COPY") for name in arguments.split()[:-1]}
    lines = (ROOT / ".dockerignore").read_text().split()
    assert {line[1:] for line in lines if line.startswith("!")} == copied


@pytest.mark.slow
def test_compose_publishes_the_servers_port_on_loopback_only(service):
    [port] = service["ports"]
    assert port["host_ip"] == "127.0.0.1"
    assert f"CALIBFEED_LISTEN=0.0.0.0:{port['target']} " in last("ENV")


@pytest.mark.slow
def test_compose_refuses_to_start_without_a_token():
    config = compose_config()
    assert config.returncode != 0
    assert "CALIBFEED_AUTH_TOKEN" in config.stderr


@pytest.mark.slow
def test_the_image_has_all_its_requirements_and_no_torch(image_path):
    env = {"PATH": image_path}
    run("pip", "check", env=env)
    installed = {
        entry["name"] for entry in json.loads(run("pip", "list", "--format=json", env=env))
    }
    assert "transformers" in installed
    assert "torch" not in installed


@pytest.mark.slow
def test_the_service_is_healthy_and_builds_chats_for_callers_with_its_token(
    service, image_path, tmp_path
):
    volume = tmp_path / "volume"
    env = container_environment(service, image_path, volume)
    address = env["CALIBFEED_LISTEN"]
    check = json.loads(last("HEALTHCHECK").partition("CMD ")[2])
    chats = write_chats(tmp_path / "chats.jsonl")
    recipe = calibfeed.Recipe(chats, tokenizer=SMOL, num_samples=4, shuffle=False)

    assert subprocess.run(check, env=env).returncode == 1
    command = json.loads(last("ENTRYPOINT")) + service["command"]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout.readline() == f"listening on {address}\n"
            assert subprocess.run(check, env=env).returncode == 0
            with calibfeed.Client(address) as stranger, pytest.raises(calibfeed.Unauthorized):
                stranger.prepare(recipe)
            with calibfeed.Client(address, auth_token=TOKEN) as client:
                rows = [batch["input_ids"][0].tolist() for batch in client.prepare(recipe).numpy()]
        finally:
            server.send_signal(signal.SIGTERM)

    assert server.returncode == 0
    messages = [json.loads(line)["messages"] for line in chats.read_text().splitlines()[:4]]
    assert rows == reference(SMOL).apply_chat_template(messages)["input_ids"]
    assert len(list(volume.rglob("*.arrow"))) == 1
