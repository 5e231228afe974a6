"""A large new file is sent while it is hashed. It is still checked, and still sent only once."""

import hashlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import calibfeed
from calibfeed.contract.digests import HEAD_BYTES
from calibfeed.prepare import conversation, digests, offers, upload
from calibfeed.prepare.progress import Progress
from calibfeed.v1.dataset_pb2 import UploadRequest
from harness.jobs import raw_stub
from harness.server import wait_for
from harness.words import served_rows, word_rows, write_words

ROWS = word_rows(600, 30)
SIZE = 3 * 1024**2


@pytest.fixture
def large(tmp_path, monkeypatch):
    """A file of 3 MiB that no server has seen, and that is hashed on every call."""
    monkeypatch.setattr(offers, "LEAST_BYTES", 2 * 1024**2)
    monkeypatch.setattr(digests, "SETTLE_SECONDS", 3600)
    return write_words(tmp_path / "large.jsonl", ROWS, pad=os.urandom(SIZE // 60).hex())


@pytest.fixture
def sent(monkeypatch):
    """The bytes that each upload of a large file has handed to gRPC."""
    counts, pieces = {}, upload.Chunks._pieces

    def counting(self):
        for piece in pieces(self):
            if self.size > SIZE:
                counts[self] = counts.get(self, 0) + len(getattr(piece, "data", piece))
            yield piece

    monkeypatch.setattr(upload.Chunks, "_pieces", counting)
    return counts


def sha(data):
    return hashlib.sha256(data).hexdigest()


def uploads_of(server, path):
    return [event["digest"] for event in server.events("uploaded")].count(sha(path.read_bytes()))


def before_hashing(monkeypatch, path, action):
    real = digests.file_digest
    monkeypatch.setattr(
        digests, "file_digest", lambda one: (one == path and action(), real(one))[1]
    )


def arrived(server):
    return any(part.stat().st_size > SIZE // 2 for part in server.cache_dir.glob("tmp/*/upload"))


def test_the_bytes_arrive_before_their_digest_is_known(
    server, client, recipe, large, sent, monkeypatch
):
    before_hashing(monkeypatch, large, lambda: wait_for(lambda: arrived(server), 60))
    assert served_rows(client.prepare(recipe(large))) == ROWS
    assert (list(sent.values()), uploads_of(server, large)) == ([large.stat().st_size], 1)


@pytest.mark.parametrize("first_offered", [True, False])
def test_a_file_that_the_server_has_had_is_declined(
    server, client, recipe, large, sent, monkeypatch, first_offered
):
    with monkeypatch.context() as patch:
        patch.setattr(offers, "LEAST_BYTES", offers.LEAST_BYTES if first_offered else 2 * SIZE)
        client.prepare(recipe(large))
    sent.clear()
    assert client.prepare(recipe(large)).cache_hit
    assert not client.prepare(recipe(large, seq_len=2)).cache_hit
    assert max(sent.values(), default=0) <= 2 * upload.CHUNK_BYTES
    assert uploads_of(server, large) == 1


def test_a_file_of_the_same_size_and_start_is_not_taken_for_the_other(client, recipe, large):
    client.prepare(recipe(large))
    large.write_text(large.read_text().replace("w689", "w999"))
    assert served_rows(client.prepare(recipe(large)))[-1] == [687, 688, 999]


def test_ranks_that_finish_hashing_first_wait_for_the_one_that_sends(
    server, recipe, large, sent, monkeypatch
):
    asked, senders = threading.Semaphore(0), []
    real = conversation.upload

    def noting(*arguments):
        asked.release()
        real(*arguments)

    def first_is_slow():
        if not senders:
            senders.append(threading.current_thread())
            wait_for(lambda: sum(count >= HEAD_BYTES for count in list(sent.values())) >= 4, 60)
            assert all(asked.acquire(timeout=60) for _ in range(3))

    def prepare():
        return calibfeed.Client(server.address).prepare(recipe(large)).id

    monkeypatch.setattr(conversation, "upload", noting)
    before_hashing(monkeypatch, large, first_is_slow)
    with ThreadPoolExecutor(4) as pool:
        ranks = [pool.submit(prepare)]
        wait_for(lambda: arrived(server), 60)
        # The others make no offer, which would wait here, and so come with the digest.
        monkeypatch.setattr(offers, "LEAST_BYTES", 2 * SIZE)
        ranks += [pool.submit(prepare) for _ in range(3)]
        assert len({rank.result() for rank in ranks}) == 1
    assert sum(count > SIZE for count in sent.values()) == 1
    assert uploads_of(server, large) == 1


def test_a_file_that_changes_meanwhile_is_refused_and_leaves_nothing(
    server, client, recipe, large, monkeypatch
):
    before = set(server.cache_dir.glob("uploads/*"))

    def change():
        wait_for(lambda: arrived(server), 60)
        write_words(large, ROWS[:2])

    before_hashing(monkeypatch, large, change)
    with pytest.raises(calibfeed.InvalidRequest, match="changed while"):
        client.prepare(recipe(large))
    wait_for(lambda: not list(server.cache_dir.glob("tmp/*/upload")))
    assert set(server.cache_dir.glob("uploads/*")) == before


def test_an_offer_that_fails_is_followed_by_an_ordinary_upload(
    server, client, recipe, large, monkeypatch
):
    def finish(self, progress, real=offers.Offers.finish):
        for _, call in self._made:
            call.cancel()
        held.set()
        return real(self, progress)

    def pieces(self, real=upload.Chunks._pieces):
        yield from real(self)
        assert self._known or held.wait(60)

    held = threading.Event()
    monkeypatch.setattr(offers.Offers, "finish", finish)
    monkeypatch.setattr(upload.Chunks, "_pieces", pieces)
    assert served_rows(client.prepare(recipe(large))) == ROWS
    assert uploads_of(server, large) == 1


def test_progress_counts_what_was_sent_before_the_wait(client, recipe, large, monkeypatch):
    shown, seen = [], threading.Event()

    def pieces(self, real=upload.Chunks._pieces):
        yield from real(self)
        assert self._known or seen.wait(60)

    def show(self, stage, done, total, detail):
        shown.append((stage, done, total))
        if done == total > SIZE:
            seen.set()

    monkeypatch.setattr(upload.Chunks, "_pieces", pieces)
    monkeypatch.setattr(Progress, "_show", show)
    client.prepare(recipe(large))
    assert ("uploading", large.stat().st_size, large.stat().st_size) in shown


@pytest.mark.parametrize(
    ("last", "message"),
    [([], "not a SHA-256"), ([UploadRequest(digest=sha(b"other"))], "have the digest")],
)
def test_an_offer_is_kept_only_under_the_digest_of_its_bytes(server, last, message):
    data = os.urandom(1024**2)
    with raw_stub(server) as stub, pytest.raises(grpc.RpcError, match=message):
        stub.Upload(iter([UploadRequest(size=len(data), data=data), *last]))
    assert not {sha(data), sha(b"other")} & set(os.listdir(server.cache_dir / "uploads"))
