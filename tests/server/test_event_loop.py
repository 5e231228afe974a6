"""Slow work stays off the event loop, and its background work outlasts a failure."""

import asyncio
import contextlib
import fcntl
import json
import os
import shutil
import signal
import threading

import pytest

import calibfeed
from calibfeed_server import app
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.store import manifest as manifests
from calibfeed_server.store.local.cache import Cache
from harness.jobs import all_of, rows_of, token_file
from harness.ports import free_ports
from harness.stored import publish

A, B = "a" * 32, "b" * 32


def with_a_server_in_this_thread(settings, work):
    """Runs the server's loop here, and `work` in another thread."""

    async def scenario():
        serving = asyncio.create_task(app.serve(settings))
        try:
            await asyncio.to_thread(work)
        finally:
            signal.raise_signal(signal.SIGINT)
            await serving

    asyncio.run(scenario())


@pytest.fixture
def settings(tmp_path):
    (port,) = free_ports(1)
    return Settings(cache_dir=tmp_path / "cache", listen=f"127.0.0.1:{port}", drain_seconds=0)


@pytest.fixture
def slow_calls(monkeypatch):
    """Each slow call that is made, and whether it was made on the event loop's thread."""
    calls = set()

    def watch(module, name, is_slow=lambda *_: True):
        original = getattr(module, name)

        def watched(*arguments, **options):
            if is_slow(*arguments):
                calls.add((name, threading.current_thread() is threading.main_thread()))
            return original(*arguments, **options)

        monkeypatch.setattr(module, name, watched)

    watch(manifests, "parse")
    watch(json, "dumps", lambda value: isinstance(value, dict) and "report" in value)
    watch(shutil, "rmtree")
    watch(fcntl, "flock", lambda _, mode: mode == fcntl.LOCK_EX)
    return calls


@pytest.mark.slow
def test_no_call_handles_a_manifest_or_removes_a_folder_on_the_loop(settings, tmp_path, slow_calls):
    rows = token_file(tmp_path / "rows.jsonl")

    def use_everything():
        client = calibfeed.Client(settings.listen, timeout=120)
        for _ in range(2):
            id = client.prepare(all_of(tmp_path / "rows.jsonl")).id
        assert rows_of(client.dataset(id)) == rows
        assert len(client.datasets()) == 1
        client.pin(id)
        client.remove(id)
        client.gc(max_bytes=0)

    Cache(settings)  # A new folder is laid out before the server listens.
    slow_calls.clear()
    with_a_server_in_this_thread(settings, use_everything)
    assert slow_calls == {(name, False) for name in ("parse", "dumps", "rmtree", "flock")}


def test_a_hit_on_an_open_table_parses_no_manifest(settings, slow_calls):
    cache = Cache(settings)
    asyncio.run(publish(cache, settings, A, [[1]]))
    slow_calls.clear()
    assert asyncio.run(cache.find(A)).id == A
    assert not slow_calls


def test_a_reader_that_waits_for_an_eviction_holds_up_no_other(settings):
    cache = Cache(settings)

    async def scenario():
        for id in (A, B):
            await publish(cache, settings, id, [[1]])
        with contextlib.ExitStack() as eviction:
            descriptor = os.open(cache.tables.folder(A), os.O_RDONLY)
            eviction.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            rescue = threading.Timer(30, eviction.close)  # A blocked loop fails, and does not hang.
            rescue.start()
            waiting = asyncio.create_task(cache.find(A))
            await asyncio.sleep(0)
            assert (await cache.find(B)).id == B
            rescue.cancel()
            assert not waiting.done()
        assert (await waiting).id == A

    asyncio.run(scenario())


def test_the_cache_is_tidied_again_after_an_unforeseen_error(settings, monkeypatch, caplog):
    rounds = threading.Semaphore(0)

    async def tidy(_):
        rounds.release()
        raise KeyError("unforeseen")

    def see_two_rounds():
        assert all(rounds.acquire(timeout=60) for _ in range(2))

    monkeypatch.setattr(Cache, "tidy", tidy)
    monkeypatch.setattr(app, "_TIDY_SECONDS", 0.01)
    with_a_server_in_this_thread(settings, see_two_rounds)
    assert "Could not tidy the cache: 'unforeseen'" in caplog.text
