import subprocess
import sys
import threading

import grpc
import pytest

import calibfeed
from calibfeed_server import health
from calibfeed_server.rpc import auth
from calibfeed_server.rpc.routes import SERVICE
from calibfeed_server.runtime.settings import Settings
from harness.certificates import make_certificates
from harness.jobs import all_of, rows_of, token_file

READER, ADMIN = "reader-0f3a9c", "admin-77b1e2"
FOR_ADMINS = {"DeleteDataset", "PinDataset", "CollectGarbage", "DeleteJob", "DeleteName", "Import"}


def refused(server, header):
    """Calls every RPC with an empty request. Returns those turned away, by status."""
    found = {"UNAUTHENTICATED": set(), "PERMISSION_DENIED": set()}
    metadata = [("authorization", header)] if header else []
    with grpc.insecure_channel(server.address) as channel:
        for method in SERVICE.methods:
            call = channel.stream_stream(f"/{SERVICE.full_name}/{method.name}")
            try:
                list(call(iter([b""]), metadata=metadata))
            except grpc.RpcError as error:
                found.get(error.code().name, set()).add(method.name)
    return found["UNAUTHENTICATED"], found["PERMISSION_DENIED"]


def test_every_call_needs_the_token_and_only_the_admin_changes_things(start_server):
    server = start_server(auth_token=READER, admin_token=ADMIN)
    every = {method.name for method in SERVICE.methods}
    for header in (None, "Bearer wrong", "Bearer ", READER, f"Bearer {READER[:-1]}"):
        assert refused(server, header) == (every, set())
    assert refused(server, f"Bearer {READER}") == (set(), FOR_ADMINS)
    assert refused(server, f"bearer {ADMIN}") == (set(), set())
    assert health.check(server.address, tls=False) is None
    with pytest.raises(calibfeed.Unauthorized, match="CALIBFEED_AUTH_TOKEN"):
        calibfeed.Client(server.address).datasets()
    with pytest.raises(calibfeed.Unauthorized, match="admin token"):
        calibfeed.Client(server.address, auth_token=READER).gc()


def test_a_call_without_the_token_is_refused_before_its_request_comes(start_server):
    server, over = start_server(auth_token=READER), threading.Event()

    def nothing_yet():
        over.wait(120)
        yield from ()

    with grpc.insecure_channel(server.address) as channel:
        paths = [f"/{SERVICE.full_name}/{method.name}" for method in SERVICE.methods]
        calls = [channel.stream_stream(path)(nothing_yet(), timeout=60) for path in paths]
        codes = {call.code() for call in calls}
        over.set()
    assert codes == {grpc.StatusCode.UNAUTHENTICATED}


def test_a_call_that_ends_without_its_request_is_invalid(server):
    with grpc.insecure_channel(server.address) as channel:
        call = channel.stream_stream(f"/{SERVICE.full_name}/Prepare")(iter([]))
        assert call.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert "without its PrepareRequest" in call.details()


def test_one_token_may_do_everything(start_server):
    assert refused(start_server(auth_token=READER), f"Bearer {READER}") == (set(), set())


def test_an_admin_token_alone_leaves_reading_open(start_server):
    assert refused(start_server(admin_token=ADMIN), None) == (set(), FOR_ADMINS)


@pytest.mark.slow
def test_tokens_reach_no_log_manifest_or_worker(start_server, tmp_path):
    env = {"CALIBFEED_AUTH_TOKEN": READER, "CALIBFEED_ADMIN_TOKEN": ADMIN}
    server = start_server(env=env, log_level="debug")
    rows = token_file(tmp_path / "rows.jsonl")
    with pytest.raises(calibfeed.Unauthorized):
        calibfeed.Client(server.address, auth_token=READER + "x").datasets()
    client = calibfeed.Client(server.address, auth_token=ADMIN)
    assert rows_of(client.prepare(all_of(tmp_path / "rows.jsonl"))) == rows
    (worker,) = server.workers()
    written = [path.read_bytes() for path in server.cache_dir.rglob("*") if path.is_file()]
    for text in (server.log().encode(), str(worker.environ()).encode(), *written):
        assert READER.encode() not in text and ADMIN.encode() not in text


@pytest.mark.parametrize("listen", ["0.0.0.0:1", "[::]:1", "calib.example:1", "192.0.2.1:1"])
def test_listening_beyond_loopback_needs_a_lock_or_the_word(listen, tmp_path):
    for open_door in ({}, {"admin_token": ADMIN}, {"tls_cert": tmp_path, "tls_key": tmp_path}):
        with pytest.raises(calibfeed.InvalidRequest, match="--insecure"):
            auth.refuse_unguarded_address(Settings(listen=listen, **open_door))
    for allowed in ({"auth_token": READER}, {"tls_client_ca": tmp_path}, {"insecure": True}):
        assert auth.refuse_unguarded_address(Settings(listen=listen, **allowed)) is None


def test_the_server_refuses_to_start_with_an_open_door(tmp_path):
    flags = ["--listen", "0.0.0.0:0", "--cache-dir", tmp_path]
    command = [sys.executable, "-m", "calibfeed_server", *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (result.returncode, result.stdout) == (1, "")
    assert "--insecure" in result.stderr


def test_mutual_tls_admits_only_certificates_of_its_authority(start_server, tmp_path):
    ours, theirs = make_certificates(tmp_path / "ours"), make_certificates(tmp_path / "theirs")
    server = start_server(tls_cert=ours.server_cert, tls_key=ours.server_key, tls_client_ca=ours.ca)

    def datasets(tls):
        return calibfeed.Client(server.address, tls=tls, timeout=0).datasets()

    assert datasets(calibfeed.Tls(ours.ca, cert=ours.client_cert, key=ours.client_key)) == []
    stranger = calibfeed.Tls(ours.ca, cert=theirs.client_cert, key=theirs.client_key)
    for tls in (False, ours.ca, stranger):
        with pytest.raises((calibfeed.Unavailable, calibfeed.Unauthorized)):
            datasets(tls)
    assert health.check(server.address, tls=True) is None


def test_tls_files_that_do_not_fit_are_a_clear_error(tmp_path):
    files = make_certificates(tmp_path)
    with pytest.raises(calibfeed.InvalidRequest, match="both --tls-cert and --tls-key"):
        auth.credentials(Settings(tls_client_ca=files.ca))
    with pytest.raises(calibfeed.InvalidRequest, match="the certificate's own"):
        auth.credentials(Settings(tls_cert=files.server_cert, tls_key=files.client_key))
