"""Callers that misbehave. Each checks what it is told, and then leaves."""

import contextlib
import hashlib
import itertools
import threading
import time
import uuid

import grpc
import pytest

import calibfeed
from calibfeed.v1 import dataset_pb2, fetch_pb2, rows_pb2
from harness.jobs import LOOPING_TEMPLATE, all_of, chat_recipe, raw_stub, rows_of, token_file

MIB = 2**20
TOKEN = "a-token-for-the-soak"
BEARER = [("authorization", f"Bearer {TOKEN}")]
# What a server needs, so that these callers reach its limits within a second.
FLAGS = {"auth_token": TOKEN, "max_render_seconds": 0.5, "max_jobs": 16, "max_exports": 64}


class Callers:
    """Each public method is one kind of fault."""

    def __init__(self, server, folder):
        self._server, self._path = server, folder / "own.jsonl"
        self._client = calibfeed.Client(server.address, auth_token=TOKEN, timeout=120)
        self._rows = token_file(folder / "read.jsonl", 256, 2048, "read")
        self._recipe = all_of(folder / "read.jsonl")
        self._large = dataset_pb2.UploadRequest(data=bytes(8 * MIB))

    def calls_without_a_token(self, rng):
        with raw_stub(self._server) as stub:
            for _ in range(2):
                calls = [stub.Upload.future(iter([self._large])) for _ in range(16)]
                assert {call.code() for call in calls} == {grpc.StatusCode.UNAUTHENTICATED}

    def stalls_in_an_upload(self, rng):
        self._overtaken(rng, 0)

    def trickles_an_upload(self, rng):
        self._overtaken(rng, 100)

    def is_cut_off_in_an_upload(self, rng):
        with self._half_sent(rng, 0) as rows:
            time.sleep(0.05)
        assert rows_of(self._client.prepare(all_of(self._path))) == rows

    def sends_a_template_that_loops(self, rng):
        with pytest.raises(calibfeed.LimitExceeded, match="--max-render-seconds"):
            self._client.prepare(chat_recipe(f"{LOOPING_TEMPLATE}{rng.random()}"))

    def never_reads_its_streams(self, rng):
        request = fetch_pb2.FetchRequest(dataset_id=self._client.prepare(self._recipe).id)
        self._unread("Fetch", request, 32)

    def never_reads_its_exports(self, rng):
        id = self._client.prepare(self._recipe).id
        self._unread("Export", rows_pb2.ExportRequest(dataset_id=id, format="jsonl"), 4)

    def leaves_many_finished_jobs(self, rng):
        table = self._client.prepare(self._recipe)
        for _ in range(4):
            job = {"layout": "dynamic", "job": uuid.uuid4().hex, "batch_size": 128}
            assert rows_of(table, **job) == self._rows

    def uploads_and_never_builds(self, rng):
        with raw_stub(self._server) as stub:
            for data in (rng.randbytes(MIB) for _ in range(4)):
                digest = hashlib.sha256(data).hexdigest()
                whole = dataset_pb2.UploadRequest(digest=digest, size=MIB, data=data)
                stub.Upload(iter([whole]), metadata=BEARER)

    def mistypes_an_option(self, rng):
        rows = token_file(self._path, 16, 256, rng.random())
        with pytest.raises(calibfeed.InvalidRequest, match="no column 'txet'"):
            self._client.prepare(all_of(calibfeed.Source(self._path, text="txet")))
        assert rows_of(self._client.prepare(all_of(self._path))) == rows

    def _unread(self, method, request, count):
        with raw_stub(self._server) as stub:
            calls = [getattr(stub, method)(request, metadata=BEARER) for _ in range(count)]
            time.sleep(0.5)
            for call in calls:
                call.cancel()

    def _overtaken(self, rng, bytes_a_step):
        with self._half_sent(rng, bytes_a_step) as rows:
            assert rows_of(self._client.prepare(all_of(self._path))) == rows

    @contextlib.contextmanager
    def _half_sent(self, rng, bytes_a_step):
        """Writes a new file, of which an upload is under way inside the block. Gives its rows."""
        rows, leave = token_file(self._path, 100, 2048, rng.random()), threading.Event()
        data = self._path.read_bytes()

        def pieces():
            digest, half = hashlib.sha256(data).hexdigest(), len(data) // 2
            yield dataset_pb2.UploadRequest(digest=digest, size=len(data), data=data[:half])
            for start in itertools.count(half, bytes_a_step):
                if leave.wait(0.1):
                    return
                if bytes_a_step:
                    yield dataset_pb2.UploadRequest(data=data[start : start + bytes_a_step])

        with raw_stub(self._server) as stub:
            call = stub.Upload.future(pieces(), metadata=BEARER)
            call.initial_metadata()
            try:
                yield rows
            finally:
                call.cancel()
                leave.set()
