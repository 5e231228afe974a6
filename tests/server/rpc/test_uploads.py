import hashlib
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import grpc
import pytest

import calibfeed
from calibfeed.contract.digests import file_digest
from calibfeed.prepare.upload import CHUNK_BYTES, upload
from calibfeed.recipe import File
from calibfeed.transport.stubs import stub_on
from calibfeed.v1.dataset_pb2 import UploadRequest
from harness.jobs import all_of, prepare_request, raw_stub, raw_upload, rows_of, token_file
from harness.server import wait_for


def client_stub(server):
    return raw_stub(server, stub_on)


def sha(data):
    return hashlib.sha256(data).hexdigest()


@pytest.mark.parametrize(
    ("pieces", "message"),
    [
        ([], "starts with a message"),
        ([UploadRequest(digest=sha(b"right"), size=5, data=b"wrong")], "have the digest"),
        ([UploadRequest(digest=sha(b"right"), size=5, data=b"ri")], "have the digest"),
        ([UploadRequest(digest=sha(b"right"), size=2, data=b"right")], "longer than"),
        ([UploadRequest(digest="../" + "0" * 61, size=1, data=b"x")], "not a SHA-256"),
    ],
)
def test_wrong_bytes_cannot_be_planted_under_a_digest(server, pieces, message):
    with raw_stub(server) as stub:
        with pytest.raises(grpc.RpcError, match=message) as refusal:
            stub.Upload(iter(pieces))
        assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        (answer,) = stub.Prepare(prepare_request(b"right"))
    assert list(answer.missing.digests) == [sha(b"right")]


def test_a_stored_file_cannot_be_overwritten(server):
    data = os.urandom(100)
    with raw_stub(server) as stub:
        digest = raw_upload(stub, data)
        stub.Upload(iter([UploadRequest(digest=digest, size=5, data=b"other")]))
    assert (server.cache_dir / "uploads" / digest).read_bytes() == data


def test_a_second_sender_takes_over_from_one_who_leaves(server):
    data, leave = os.urandom(200_000), threading.Event()

    def half():
        yield UploadRequest(digest=sha(data), size=len(data), data=data[:100_000])
        leave.wait(120)

    with raw_stub(server) as stub:
        first = stub.Upload.future(half())
        wait_for(lambda: list(server.cache_dir.glob("tmp/*/upload")))
        whole = UploadRequest(digest=sha(data), size=len(data), data=data)
        second = stub.Upload.future(iter([whole]))
        first.cancel()
        leave.set()
        second.result()
    assert (server.cache_dir / "uploads" / sha(data)).read_bytes() == data
    assert not list(server.cache_dir.glob("tmp/*/upload"))


@pytest.mark.parametrize("bytes_a_step", [0, 100], ids=["stalls", "trickles"])
def test_a_second_sender_overtakes_a_slow_one_whose_call_succeeds_too(server, bytes_a_step):
    data, overtaken = random.Random(bytes_a_step).randbytes(2_000_000), threading.Event()

    def slowly():
        sent = 500_000
        yield UploadRequest(digest=sha(data), size=len(data), data=data[:sent])
        while not overtaken.wait(0.1):
            if bytes_a_step:
                yield UploadRequest(data=data[sent : sent + bytes_a_step])
                sent += bytes_a_step
        yield UploadRequest(data=data[sent : sent + 1])  # The rest is no longer needed.

    with raw_stub(server) as stub:
        first = stub.Upload.future(slowly())
        first.initial_metadata()
        try:
            raw_upload(stub, data)
            assert not first.done()
        finally:
            overtaken.set()
        first.result()
    assert (server.cache_dir / "uploads" / sha(data)).read_bytes() == data
    assert [event["digest"] for event in server.events("uploaded")].count(sha(data)) == 1


def test_uploads_that_no_build_follows_stay_within_the_cache_size(start_server):
    server = start_server(cache_size=250_000)
    with raw_stub(server) as stub:
        digests = [raw_upload(stub, random.Random(n).randbytes(100_000)) for n in range(6)]
    kept = os.listdir(server.cache_dir / "uploads")
    assert len(kept) == 2 and digests[-1] in kept


def test_files_that_the_cache_cannot_hold_together_are_refused_unsent(start_server, tmp_path):
    (folder := tmp_path / "data").mkdir()
    for seed in range(3):
        token_file(folder / f"{seed}.jsonl", 16, 1000, seed)  # About 110 kB.
    server = start_server(cache_size=250_000)
    with pytest.raises(calibfeed.LimitExceeded, match=r"together.*--cache-size"):
        calibfeed.Client(server.address).prepare(all_of(folder))
    assert not server.events("uploaded")


def test_a_corrected_call_does_not_send_its_file_again(server, tmp_path):
    rows = token_file(path := tmp_path / "rows.jsonl", seed="corrected")
    client = calibfeed.Client(server.address)
    with pytest.raises(calibfeed.NotEnoughData):
        client.prepare(all_of(path, num_samples=1000))
    assert rows_of(client.prepare(all_of(path))) == rows
    assert [event["digest"] for event in server.events("uploaded")].count(file_digest(path)) == 1


def test_of_ranks_that_send_one_file_together_only_one_reads_it(server, tmp_path):
    path = tmp_path / "large.txt"
    path.write_bytes(random.Random(0).randbytes(24 * CHUNK_BYTES))
    file = File(path.name, file_digest(path), path.stat().st_size)

    def send(_):
        progress = mock.Mock()
        with client_stub(server) as stub:
            upload(stub, (), [(file, path)], progress)
        return progress.sent.call_count

    with ThreadPoolExecutor(6) as pool:
        *others, sender = sorted(pool.map(send, range(6)))
    assert sender == 24 and max(others) <= 1


@pytest.mark.parametrize("of_another_file", [False, True])
@pytest.mark.parametrize("silent", [False, True], ids=["reset", "silent"])
def test_an_upload_that_was_cut_off_is_resumed(server, tmp_path, silent, of_another_file):
    rows = token_file(path := tmp_path / "rows.jsonl", 400, 2000, f"cut {silent} {of_another_file}")
    data, leave, half = path.read_bytes(), threading.Event(), 3 * CHUNK_BYTES
    # Another file may have the same size and the same first bytes.
    sent = data[: half - 1] + b"?" if of_another_file else data[:half]

    def first_half():
        yield UploadRequest(digest=sha(data), size=len(data), data=sent)
        leave.wait(120)

    before, progress = set(os.listdir(server.cache_dir / "uploads")), mock.Mock()
    with client_stub(server) as stub:
        call = stub.Upload.future(first_half())
        wait_for(
            lambda: [p for p in server.cache_dir.glob("tmp/*/upload") if p.stat().st_size == half]
        )
        if not silent:
            call.cancel()
            wait_for(lambda: set(os.listdir(server.cache_dir / "uploads")) - before)
        upload(stub, (), [(File(path.name, sha(data), len(data)), path)], progress)
        skipped, *rest = (sent.args[0] for sent in progress.sent.call_args_list)
        assert (skipped, sum(rest)) == (half, len(data) - half)
        assert (server.cache_dir / "uploads" / sha(data)).exists() != of_another_file
        assert rows_of(calibfeed.Client(server.address).prepare(all_of(path))) == rows
        call.cancel()
        leave.set()
    wait_for(lambda: not list(server.cache_dir.glob("tmp/*/upload")))
    assert set(os.listdir(server.cache_dir / "uploads")) - before == {sha(data)}
