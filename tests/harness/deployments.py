"""Reads the Dockerfile, the Compose file and the Kubernetes manifests."""

import json
import os
import re
import shlex
import subprocess
from dataclasses import dataclass

import yaml

from harness.programs import ROOT, program


@dataclass
class Container:
    command: list[str]
    variables: dict[str, str]
    health_check: list[str] | None = None


def instructions(keywords):
    """The Dockerfile's instructions that match a pattern, as pairs of keyword and arguments."""
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
    return re.findall(rf"^({keywords}) +(.*)$", text, re.MULTILINE)


def last(keyword):
    return instructions(keyword)[-1][1]


def our_image():
    return Container(
        json.loads(last("ENTRYPOINT")),
        dict(pair.split("=", 1) for pair in shlex.split(last("ENV"))),
        json.loads(last("HEALTHCHECK").partition("CMD ")[2]),
    )


def compose_config(*profiles, **variables):
    command = [program("docker-compose"), "--env-file", os.devnull, "config", "--format", "json"]
    env = {"PATH": os.environ["PATH"], "COMPOSE_PROFILES": ",".join(profiles), **variables}
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)


def compose_services(*profiles, **variables):
    config = compose_config(*profiles, **variables)
    assert config.returncode == 0, config.stderr
    return json.loads(config.stdout)["services"]


def compose_container(service):
    image = our_image() if "build" in service else Container([], {})
    given = {name: value for name, value in service.get("environment", {}).items() if value}
    return Container(
        (service.get("entrypoint") or image.command) + (service.get("command") or []),
        image.variables | given,
        service.get("healthcheck", {}).get("test", [])[1:] or image.health_check,
    )


def manifests():
    """Every object in deploy/, by kind and name."""
    texts = [path.read_text() for path in sorted((ROOT / "deploy").glob("*.yaml"))]
    objects = [found for text in texts for found in yaml.safe_load_all(text)]
    return {(found["kind"], found["metadata"]["name"]): found for found in objects}


def pod_container(kind, name, secret, index=None):
    """The container of a workload, with its variables filled in as a kubelet would."""
    [spec] = manifests()[kind, name]["spec"]["template"]["spec"]["containers"]
    variables = dict(secret) if "envFrom" in spec else {}

    def expanded(text):
        return re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], text)

    for entry in spec["env"]:
        match entry:
            case {"value": value}:
                variables[entry["name"]] = expanded(value)
            case {"valueFrom": {"secretKeyRef": {"key": key}}}:
                variables[entry["name"]] = secret[key]
            case {"valueFrom": {"fieldRef": {"fieldPath": path}}} if "completion-index" in path:
                variables[entry["name"]] = str(index)
    image = our_image() if spec["image"].startswith("calibfeed:") else Container([], {})
    command = spec.get("command", image.command) + spec.get("args", [])
    return Container([*map(expanded, command)], image.variables | variables, image.health_check)
