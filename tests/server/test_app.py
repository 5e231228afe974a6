"""The server as a process: flags, standard services, the drain, logs and metrics."""

import dataclasses
import logging
import re
import signal
import subprocess
import sys
import tempfile
import threading
import urllib.request
from pathlib import Path

import click
import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from prometheus_client.parser import text_string_to_metric_families

import calibfeed
from calibfeed.v1.dataset_pb2 import UploadRequest
from calibfeed_server import health
from calibfeed_server.__main__ import main
from calibfeed_server.runtime import logs
from calibfeed_server.runtime.flags import settings_from
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.store.digests import file_digest
from harness.jobs import all_of, raw_stub, rows_of, token_file
from harness.server import wait_for


def parse(*arguments):
    return settings_from(main.make_context("serve", list(arguments)))


def failed_start(tmp_path, *arguments):
    command = [sys.executable, "-m", "calibfeed_server", "--cache-dir", tmp_path, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    return result.stderr


def test_without_flags_the_settings_are_the_defaults_and_on_loopback(monkeypatch):
    monkeypatch.delenv("CALIBFEED_CACHE_DIR")
    monkeypatch.delenv("CALIBFEED_FROZEN_SECONDS")
    assert parse() == Settings(cache_dir=Settings.cache_dir.resolve())
    assert parse().listen == "127.0.0.1:50051"


@pytest.mark.parametrize(
    "flag", ["--metrics-listen=unix:/x", "--job-idle-seconds=0", "--lease-seconds=0"]
)
def test_values_that_cannot_work_are_refused(flag):
    with pytest.raises(click.BadParameter):
        parse(flag)


def test_a_live_server_s_socket_is_not_taken_but_a_dead_one_s_is(start_server, tmp_path):
    with tempfile.TemporaryDirectory() as folder:
        first = start_server(listen=f"unix:{folder}/socket")
        assert "another server is there" in failed_start(tmp_path, "--listen", first.address)
        first.kill()
        assert calibfeed.Client(first.start().address).datasets() == []


def test_a_flag_wins_over_its_variable(monkeypatch):
    monkeypatch.setenv("CALIBFEED_CACHE_SIZE", "1.5GiB")
    monkeypatch.setenv("CALIBFEED_ALLOW_URL", "https://a.example/ https://b.example/")
    monkeypatch.setenv("CALIBFEED_WORKERS", "7")
    monkeypatch.setenv("CALIBFEED_AUTH_TOKEN", "")
    settings = parse("--workers", "3", "--max-upload-bytes", "20MB")
    assert (settings.cache_size, settings.max_upload_bytes) == (3 * 2**29, 20_000_000)
    assert settings.allow_url == ("https://a.example/", "https://b.example/")
    assert (settings.workers, settings.auth_token) == (3, None)


def test_no_variable_makes_a_server_embedded_and_an_embedded_one_needs_no_token(monkeypatch):
    monkeypatch.setenv("CALIBFEED_EMBEDDED", "1")
    monkeypatch.setenv("CALIBFEED_AUTH_TOKEN", "for-another-server")
    assert not parse().embedded
    assert parse("--embedded", "--listen", "unix:socket").auth_token is None


def test_the_manual_names_every_flag():
    manual = (Path(__file__).parents[2] / "docs").glob("*.md")
    named = {flag for page in manual for flag in re.findall(r"--([a-z-]+)", page.read_text())}
    flags = {field.name.replace("_", "-") for field in dataclasses.fields(Settings)}
    assert flags - named <= {"embedded"}


def test_a_port_that_is_taken_is_a_clear_error(server, tmp_path):
    assert "Another server may be there" in failed_start(tmp_path, "--listen", server.address)


def test_a_cache_of_a_newer_format_stops_the_start(tmp_path):
    (tmp_path / "calibfeed.json").write_text('{"format_version": 99}')
    assert "format version 99" in failed_start(tmp_path, "--listen", "127.0.0.1:0")
    assert [path.name for path in tmp_path.iterdir()] == ["calibfeed.json"]


@pytest.mark.parametrize("prefix", ["data.example/sets", "ftp://data.example/", "s3://"])
def test_a_prefix_that_is_no_address_stops_the_start(tmp_path, prefix):
    said = failed_start(tmp_path, "--listen", "127.0.0.1:0", "--allow-url", prefix)
    assert "--allow-url" in said


def test_health_and_reflection_are_standard(server):
    with grpc.insecure_channel(server.address) as channel:
        for service in ("", "calibfeed.v1.CalibfeedService"):
            request = health_pb2.HealthCheckRequest(service=service)
            assert health_pb2_grpc.HealthStub(channel).Check(request).status == 1
        database = ProtoReflectionDescriptorDatabase(channel)
        assert "calibfeed.v1.CalibfeedService" in database.get_services()
        assert database.FindFileContainingSymbol("calibfeed.v1.Recipe").name.endswith(
            "recipe.proto"
        )
    assert health.check(server.address, tls=False) is None


def test_sigterm_lets_a_call_finish_and_takes_no_new_one(start_server, tmp_path):
    server, go_on = start_server(drain_seconds=100), threading.Event()
    (tmp_path / "file").write_bytes(b"first second")
    digest = file_digest(tmp_path / "file")

    def pieces():
        yield UploadRequest(digest=digest, size=12, data=b"first ")
        go_on.wait(120)
        yield UploadRequest(data=b"second")

    with raw_stub(server) as stub:
        call = stub.Upload.future(pieces())
        wait_for(lambda: list(server.cache_dir.glob("tmp/*/upload")))
        server.process.send_signal(signal.SIGTERM)
        wait_for(lambda: health.check(server.address, tls=False))
        go_on.set()
        call.result()
        assert server.process.wait(60) == 0
    assert (server.cache_dir / "uploads" / digest).read_bytes() == b"first second"
    assert "Traceback" not in server.log()


@pytest.mark.slow
def test_a_paused_stream_goes_on_after_a_drain_and_a_restart(start_server, tmp_path):
    rows = token_file(tmp_path / "rows.jsonl", 4096, 2048)
    server = start_server(drain_seconds=0.2)
    dataset = calibfeed.Client(server.address).prepare(all_of(tmp_path / "rows.jsonl"))
    batches = iter(dataset.numpy(batch_size=8))
    got = next(batches)["input_ids"].tolist()
    workers = server.workers()
    assert server.stop() == 0
    assert workers and not any(worker.is_running() for worker in workers)
    server.start()
    assert got + [row for batch in batches for row in batch["input_ids"].tolist()] == rows
    assert "Traceback" not in server.log()


@pytest.mark.slow
def test_metrics_and_logs_tell_what_happened(start_server, tmp_path):
    rows = token_file(tmp_path / "rows.jsonl")
    server = start_server(metrics_listen="127.0.0.1:0")
    client = calibfeed.Client(server.address)
    client.prepare(all_of(tmp_path / "rows.jsonl"))
    dataset = client.prepare(all_of(tmp_path / "rows.jsonl"))
    options = {"layout": "dynamic", "job": "gptq", "dp_rank": 1, "dp_size": 2, "batch_size": 4}
    assert rows_of(dataset, **options) == rows
    with pytest.raises(calibfeed.NotEnoughData):
        client.prepare(all_of(tmp_path / "rows.jsonl", num_samples=17))
    wait_for(lambda: client.gc(max_bytes=0).used_bytes == 0)

    (started,) = server.events("metrics_started")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{started['address']}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    seen = {
        (sample.name.removeprefix("calibfeed_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }
    expected = {
        ("cache_hits_total",): 1,
        ("cache_misses_total",): 1,
        ("builds_total", "ok"): 1,
        ("builds_total", "failed"): 1,
        ("received_bytes_total",): (tmp_path / "rows.jsonl").stat().st_size,
        ("claims_total",): 4,
        ("streams",): 0,
        ("evictions_total", "table"): 1,
        ("evictions_total", "upload"): 1,
        ("cache_bytes",): 0,
        ("first_response_seconds_count", "Upload"): 1,
        ("calls_total", "OUT_OF_RANGE", "Prepare"): 1,
    }
    assert {key: seen.get(key) for key in expected} == expected
    assert seen["sent_bytes_total",] >= 16 * 32 * 2
    named = [line for line in server.log().splitlines() if '"job": "gptq"' in line]
    assert any(dataset.id in line and '"dp_rank": 1' in line for line in named)


def test_a_callers_text_cannot_forge_a_log_line(capsys):
    root = logging.getLogger()
    handlers = root.handlers[:]
    try:
        logs.configure(Settings())
        logs.event("fetch", job="a\n2026 error forged \x1b[2J")
    finally:
        root.handlers[:] = handlers
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith(r'info fetch job="a\n2026 error forged \u001b[2J"')
