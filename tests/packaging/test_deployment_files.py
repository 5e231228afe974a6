import re
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from calibfeed.contract.sizes import parse_size
from harness.commands import run
from harness.deployments import compose_config, compose_services, instructions, last, manifests
from harness.programs import ROOT

TOKEN = {"CALIBFEED_AUTH_TOKEN": "a-token"}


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
def test_compose_starts_one_server_with_a_volume_unless_a_profile_is_named():
    [service] = compose_services(**TOKEN).values()
    assert [mount["target"] for mount in service["volumes"]] == [last("VOLUME")]


@pytest.mark.slow
def test_compose_publishes_only_the_servers_and_only_on_loopback():
    services = compose_services("demo", "cluster", **TOKEN)
    ports = {name: service["ports"] for name, service in services.items() if "ports" in service}
    assert ports.keys() == {"calibfeed", "replica-1", "replica-2"}
    assert len({port["published"] for [port] in ports.values()}) == 3
    for [port] in ports.values():
        assert port["host_ip"] == "127.0.0.1"
        assert f"CALIBFEED_LISTEN=0.0.0.0:{port['target']} " in last("ENV")


@pytest.mark.slow
def test_compose_refuses_to_start_without_a_token():
    config = compose_config()
    assert config.returncode != 0
    assert "CALIBFEED_AUTH_TOKEN" in config.stderr


@pytest.mark.slow
def test_the_manifests_meet_the_kubernetes_schemas():
    import kubernetes_validate

    known = [each for (kind, _), each in manifests().items() if kind != "RayCluster"]
    pods = [
        {"apiVersion": "v1", "kind": "PodTemplate", "template": group["template"]}
        for group in ray_groups()
    ]
    for manifest in known + pods:
        kubernetes_validate.validate(manifest, "1.34", strict=True)


def ray_groups():
    cluster = manifests()["RayCluster", "calibfeed-ray"]["spec"]
    return [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]


@pytest.mark.slow
def test_the_ray_cluster_starts_with_options_that_ray_has():
    usage = run(Path(sys.executable).with_name("ray"), "start", "--help")
    for name in (name for group in ray_groups() for name in group["rayStartParams"]):
        assert f"--{name} " in usage


def test_the_ray_cluster_has_the_tested_versions_and_the_manuals_address():
    dockerfile = (ROOT / "deploy" / "ray.Dockerfile").read_text()
    assert f"BASE_IMAGE=calibfeed:{version('calibfeed')}\n" in dockerfile
    *_, ray = re.findall(r"^ray==(\S+)", (ROOT / "requirements/dev.txt").read_text(), re.MULTILINE)
    assert f']=={ray}"' in dockerfile
    assert manifests()["RayCluster", "calibfeed-ray"]["spec"]["rayVersion"] == ray
    head, *others = (group["template"]["spec"]["containers"][0] for group in ray_groups())
    assert {each["image"] for each in (head, *others)} == {f"calibfeed-ray:{version('calibfeed')}"}
    [port] = [port["containerPort"] for port in head["ports"] if port["name"] == "client"]
    assert f"ray://calibfeed-ray-head-svc:{port}" in (ROOT / "docs" / "deploying.md").read_text()


def test_each_service_is_headless_and_leads_to_its_pods_ports():
    objects = manifests()
    for kind, name in [("Deployment", "calibfeed"), ("StatefulSet", "calibfeed-valkey")]:
        service, pod = objects["Service", name]["spec"], objects[kind, name]["spec"]["template"]
        [container] = pod["spec"]["containers"]
        assert service["clusterIP"] == "None"
        assert service["selector"] == pod["metadata"]["labels"]
        offered = [port["containerPort"] for port in container["ports"]]
        assert [port["port"] for port in service["ports"]] == offered


def test_the_replicas_run_this_version_and_are_probed_where_they_listen():
    [server] = manifests()["Deployment", "calibfeed"]["spec"]["template"]["spec"]["containers"]
    assert server["image"] == f"calibfeed:{version('calibfeed')}"
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert f"CALIBFEED_LISTEN=0.0.0.0:{server[probe]['grpc']['port']} " in last("ENV")


def test_the_replicas_volume_holds_the_cache_and_every_build_at_its_limits():
    pod = manifests()["Deployment", "calibfeed"]["spec"]["template"]["spec"]
    given = {entry["name"]: entry["value"] for entry in pod["containers"][0]["env"]}
    cache, upload, decompressed, table = (
        parse_size(given[f"CALIBFEED_{name}"])
        for name in ("CACHE_SIZE", "MAX_UPLOAD_BYTES", "MAX_DECOMPRESSED_BYTES", "MAX_TABLE_BYTES")
    )
    [volume] = (each["emptyDir"] for each in pod["volumes"] if each["name"] == "cache")
    builds = 2 * 2  # By default, two small ones and two large ones.
    assert parse_size(volume["sizeLimit"] + "B") >= cache + builds * (
        upload + decompressed + 2 * table
    )
