"""Builds with several callers and servers, when one of them leaves, hangs or dies."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest

import calibfeed
from calibfeed.recipe import FITS
from harness.jobs import (
    all_of,
    chat_recipe,
    frozen_worker,
    leftovers,
    prepare_request,
    python_hook,
    raw_stub,
    raw_upload,
    rows_of,
    token_file,
    until_stage,
)
from harness.manual import write_corpus
from harness.models import SMOL
from harness.server import wait_for

pytestmark = pytest.mark.slow

ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}x"


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def rows(tmp_path):
    return token_file(tmp_path / "rows.jsonl")


@pytest.fixture
def data(tmp_path, rows):
    return (tmp_path / "rows.jsonl").read_bytes()


def test_the_first_callers_leaving_does_not_cancel_the_build(start_server, data, rows):
    server = start_server()
    worker = frozen_worker(server)
    with raw_stub(server) as one, raw_stub(server) as other:
        raw_upload(one, data)
        first = one.Prepare(prepare_request(data))
        until_stage(first, "building")
        second = other.Prepare(prepare_request(data))
        until_stage(second, "building")
        first.cancel()
        # An abandoned build beside it shows when the time for coming back has run out.
        abandoned = one.Prepare(prepare_request(data, seq_len=5))
        until_stage(abandoned, "building")
        (unwanted,) = wait_for(lambda: [w for w in server.workers() if w.pid != worker.pid])
        unwanted.suspend()
        abandoned.cancel()
        wait_for(lambda: gone(unwanted))
        worker.resume()
        id = list(second)[-1].prepared.dataset.id
    assert rows_of(calibfeed.Client(server.address).dataset(id)) == rows
    assert [event["dataset"] for event in server.events("build_started")].count(id) == 1
    assert not list((server.cache_dir / "tmp").iterdir())


def test_a_waiting_server_takes_over_when_the_builder_dies(start_server, data, rows):
    builder = start_server()
    waiter = start_server(cache_dir=builder.cache_dir)
    worker = frozen_worker(builder)
    with raw_stub(builder) as one, raw_stub(waiter) as other:
        raw_upload(one, data)
        first = one.Prepare(prepare_request(data))
        until_stage(first, "building")
        second = other.Prepare(prepare_request(data))
        until_stage(second, "building elsewhere")
        builder.kill()
        id = list(second)[-1].prepared.dataset.id
    worker.resume()
    wait_for(lambda: gone(worker))
    assert rows_of(calibfeed.Client(waiter.address).dataset(id)) == rows
    assert [event["dataset"] for event in waiter.events("build_finished")] == [id]


def test_a_killed_worker_is_replaced_and_a_full_queue_refuses(start_server, data, rows):
    server = start_server(workers=1, max_queued_builds=1)
    worker = frozen_worker(server)
    with raw_stub(server) as stub:
        raw_upload(stub, data)
        running = stub.Prepare(prepare_request(data))
        until_stage(running, "building")
        queued = stub.Prepare(prepare_request(data, seq_len=5))
        until_stage(queued, "queued")
        with pytest.raises(grpc.RpcError, match="--max-queued-builds") as refusal:
            list(stub.Prepare(prepare_request(data, seq_len=6)))
        assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        worker.kill()
        ids = [list(call)[-1].prepared.dataset.id for call in (running, queued)]
    client = calibfeed.Client(server.address)
    assert rows_of(client.dataset(ids[0])) == rows
    assert rows_of(client.dataset(ids[1])) == [row[:5] for row in rows]


def test_a_build_that_keeps_crashing_fails_with_the_signal(start_server, tmp_path, rows):
    server = start_server()
    client, done = calibfeed.Client(server.address), threading.Event()

    def crash_each_worker():
        while not done.wait(0.05):
            for worker in server.workers():
                if not gone(worker):
                    worker.send_signal(11)

    with ThreadPoolExecutor() as pool:
        pool.submit(crash_each_worker)
        try:
            with pytest.raises(calibfeed.CalibfeedError, match="ended with SIGSEGV"):
                client.prepare(all_of(tmp_path / "rows.jsonl"))
        finally:
            done.set()
    assert leftovers(server.cache_dir) == []
    assert rows_of(client.prepare(all_of(tmp_path / "rows.jsonl"))) == rows


def test_a_build_that_hangs_fails_alone(start_server, tmp_path, rows):
    server = start_server(max_build_seconds=20, max_render_seconds=3600)
    client = calibfeed.Client(server.address)
    with ThreadPoolExecutor() as pool:
        hanging = pool.submit(client.prepare, chat_recipe(ENDLESS))
        wait_for(lambda: server.events("build_started"))
        assert rows_of(client.prepare(all_of(tmp_path / "rows.jsonl"))) == rows
        with pytest.raises(calibfeed.LimitExceeded, match="--max-build-seconds"):
            hanging.result()
    assert len(server.workers()) == 1


def test_a_build_past_its_memory_fails_alone(start_server, tmp_path, rows):
    server = start_server(max_build_memory="1GiB", max_render_seconds=3600)
    client = calibfeed.Client(server.address)
    hungry = "{% set filler = messages[0].content * 400000000 %}" + ENDLESS
    with pytest.raises(calibfeed.LimitExceeded, match="--max-build-memory"):
        client.prepare(chat_recipe(hungry))
    assert leftovers(server.cache_dir) == []
    assert rows_of(client.prepare(all_of(tmp_path / "rows.jsonl"))) == rows


def test_servers_without_file_locks_still_give_the_right_table(start_server, tmp_path, rows):
    cache = tmp_path / "cache"
    hook = f"""
import errno, fcntl, os
real = fcntl.flock
def flock(descriptor, mode):
    if os.readlink(f"/proc/self/fd/{{descriptor}}").startswith({str(cache)!r}):
        raise OSError(errno.ENOLCK, "No locks available")
    return real(descriptor, mode)
fcntl.flock = flock
"""
    env = python_hook(tmp_path / "hook", hook)
    servers = [start_server(cache_dir=cache, env=env) for _ in range(2)]

    def fetch(server):
        return rows_of(calibfeed.Client(server.address).prepare(all_of(tmp_path / "rows.jsonl")))

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(fetch, servers)) == [rows, rows]
    assert all("File locks do not work" in server.log() for server in servers)
    assert len(list((cache / "tables").iterdir())) == 1


def test_tables_do_not_depend_on_the_number_of_workers_or_threads(start_server, tmp_path):
    corpus = write_corpus(tmp_path / "corpus.jsonl")
    recipes = [
        calibfeed.Recipe(corpus, tokenizer=SMOL, num_samples=40, seq_len=64, fit=fit, seed=seed)
        for seed, fit in enumerate(FITS[:4] * 2)
    ]

    def tables(workers):
        server = start_server(workers=workers, env={"RAYON_NUM_THREADS": str(workers)})
        with ThreadPoolExecutor(len(recipes)) as pool:
            built = list(pool.map(calibfeed.Client(server.address).prepare, recipes))
        assert (len(server.workers()) > 1) == (workers > 1)
        return [(each.id, each.digest, each.manifest["report"]) for each in built]

    assert tables(1) == tables(3)
