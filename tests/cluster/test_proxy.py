"""A server behind a real nginx, which routes by host name and cuts calls that are silent."""

import grp
import os
import pwd
import socket
import subprocess
import time

import grpc
import pytest

import calibfeed
from calibfeed.v1 import service_pb2_grpc
from harness.certificates import make_certificates
from harness.jobs import all_of, prepare_request, rows_of, token_file
from harness.ports import free_ports
from harness.programs import program
from harness.server import wait_for
from harness.web import WebServer

pytestmark = pytest.mark.slow

IDLE_SECONDS = 3

CONFIG = """
user {user} {group}; daemon off; master_process off; pid nginx.pid; events {{}}
http {{
    access_log off; http2 on; client_max_body_size 0;
    client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
    scgi_temp_path tmp; uwsgi_temp_path tmp;
    ssl_certificate {files.server_cert}; ssl_certificate_key {files.server_key};
    server {{ listen 127.0.0.1:{plain} default_server; return 404; }}
    server {{ listen 127.0.0.1:{tls} ssl default_server; return 404; }}
    server {{
        listen 127.0.0.1:{plain}; listen 127.0.0.1:{tls} ssl; server_name localhost;
        location / {{ grpc_pass {address}; grpc_read_timeout {idle}s; }}
    }}
}}
"""


@pytest.fixture
def behind_nginx(tmp_path):
    """Gives the plain port, the TLS port and the CA of a proxy that knows only `localhost`."""
    started = []

    def listening(port):
        assert started[0].poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    def start(server, idle=60):
        (plain, tls), files = free_ports(2), make_certificates(tmp_path)
        own = {"user": pwd.getpwuid(os.getuid())[0], "group": grp.getgrgid(os.getgid())[0]}
        text = CONFIG.format(
            plain=plain, tls=tls, files=files, address=server.address, idle=idle, **own
        )
        (tmp_path / "nginx.conf").write_text(text)
        command = [program("nginx"), "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]
        started.append(subprocess.Popen(command))
        wait_for(lambda: listening(plain) and listening(tls))
        return plain, tls, files.ca

    yield start
    for process in started:
        process.kill()
        process.wait()


class SlowSite(WebServer):
    def page(self, asked):
        time.sleep(2 * IDLE_SECONDS)
        return super().page(asked)


def from_site(site):
    return prepare_request(b"", sources=[{"location": {"name": f"{site.url}/rows.jsonl"}}])


def test_a_proxy_routes_by_the_name_that_the_caller_gave(server, behind_nginx, tmp_path):
    plain, tls, ca = behind_nginx(server)
    rows = token_file(tmp_path / "rows.jsonl")
    for client in (
        calibfeed.Client(f"localhost:{plain}"),
        calibfeed.Client(f"localhost:{tls}", tls=ca),
    ):
        assert rows_of(client.prepare(all_of(tmp_path / "rows.jsonl"))) == rows
    with pytest.raises(calibfeed.CalibfeedError, match="404"):
        calibfeed.Client(f"127.0.0.1:{plain}").presets()


def test_heartbeats_carry_a_slow_download_and_a_build_past_the_idle_limit(
    start_server, behind_nginx, tmp_path
):
    token_file(tmp_path / "rows.jsonl")
    with SlowSite() as site:
        site.pages["/rows.jsonl"] = (tmp_path / "rows.jsonl").read_bytes()
        server = start_server(allow_url=site.url, heartbeat_seconds=0.2)
        plain, *_ = behind_nginx(server, IDLE_SECONDS)
        with grpc.insecure_channel(
            f"localhost:{plain}", [("grpc.enable_http_proxy", 0)]
        ) as channel:
            *before, last = service_pb2_grpc.CalibfeedServiceStub(channel).Prepare(from_site(site))
    assert last.prepared.dataset.num_rows == 16
    assert {each.WhichOneof("event") for each in before} == {"progress"}
    stages = [each.progress.stage for each in before]
    assert stages[0] == "finding the data"
    assert stages.count("loading the tokenizer") > 1


def test_without_heartbeats_the_proxy_cuts_that_call(start_server, behind_nginx):
    with SlowSite() as site:
        server = start_server(allow_url=site.url, heartbeat_seconds=3600)
        plain, *_ = behind_nginx(server, 1)
        with (
            grpc.insecure_channel(f"localhost:{plain}", [("grpc.enable_http_proxy", 0)]) as channel,
            pytest.raises(grpc.RpcError, match="504"),
        ):
            next(service_pb2_grpc.CalibfeedServiceStub(channel).Prepare(from_site(site)))
