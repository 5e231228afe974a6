"""Whole or absent: through SIGKILL, a full disk and damaged files."""

import operator
import os
import pickle
import random
import signal
import socket
import subprocess
import sys
import types

import pytest

import calibfeed
from calibfeed.contract.digests import file_digest
from calibfeed_server.builds import worker
from calibfeed_server.runtime.settings import Settings
from harness.jobs import (
    all_of,
    fill,
    many_token_files,
    python_hook,
    raw_stub,
    raw_upload,
    remembered_answers,
    rows_of,
    stored_files,
    token_file,
)
from harness.stored import flip_byte

pytestmark = pytest.mark.slow

# Once the file `trigger` exists, this counts the steps of one phase and kills the server with
# SIGKILL just before the step that the file names. It runs in the workers too.
KILLER = """
import json, os, signal, sys
SERVER = int(os.environ.setdefault("TEST_SERVER_PID", str(os.getpid())))
state = {"phase": None, "steps": 0}

def step(phase):
    if state["phase"] != phase or not os.path.exists(TRIGGER):
        return
    wanted, number = json.loads(os.readlink(TRIGGER + ".plan"))
    if wanted == phase:
        state["steps"] += 1
        if state["steps"] >= number:
            os.kill(SERVER, signal.SIGKILL)

def before(owner, name, phase):
    real = getattr(owner, name)
    def wrapped(*args, **kwargs):
        state["phase"] = phase if os.path.exists(TRIGGER) else None  # Not of an earlier build.
        step(phase)
        return real(*args, **kwargs)
    setattr(owner, name, wrapped)

def audit(event, args):
    if event in ("open", "os.rename", "os.remove", "os.rmdir") and CACHE in str(args[0]):
        step("publish")

from calibfeed_server.store import manifest, table
from calibfeed_server.store.local import uploads
from calibfeed_server.pipeline import plan
# Small chunks give a small file enough points at which to die.
plan._LATER_SCALE = plan._LARGE_BUILD_SCALE = 1
before(uploads.Incoming, "store", "upload")
before(uploads.Incoming, "commit", "upload")
before(uploads.Uploads, "adopt", "upload")
before(table.TableWriter, "extend", "build")
before(manifest, "seal", "publish")
sys.addaudithook(audit)
"""

# An upload of about 16 pieces, over 30 chunks, and a table of three record batches.
ROWS, LENGTH = 1200, 2048


def kill_points():
    rng = random.Random(0)
    points = [("upload", step) for step in rng.sample(range(1, 18), 15)]
    points += [("build", chunk) for chunk in rng.sample(range(1, 30), 17)]
    points += [("publish", step) for step in range(1, 19)]
    return rng.sample(points, 50)


@pytest.mark.timeout(1800)
def test_sigkill_at_fifty_points_never_leaves_a_wrong_table(start_server, tmp_path):
    source, trigger, cache = tmp_path / "rows.jsonl", tmp_path / "trigger", tmp_path / "cache"
    rows = token_file(source, ROWS, LENGTH)
    hook = f"TRIGGER, CACHE = {str(trigger)!r}, {str(cache)!r}" + KILLER
    server = start_server(cache_dir=cache, env=python_hook(tmp_path / "hook", hook))
    survived = set()
    for phase, step in kill_points():
        plan = trigger.with_suffix(".plan")
        plan.unlink(missing_ok=True)
        plan.symlink_to(f'["{phase}", {step}]')  # Reading a link raises no audit event.
        trigger.touch()
        with pytest.raises(calibfeed.Unavailable):
            calibfeed.Client(server.address, timeout=0).prepare(all_of(source))
        assert server.process.wait(60) == -signal.SIGKILL, (phase, step)
        trigger.unlink()
        server.stop()

        client = calibfeed.Client(server.start().address)
        listed = client.datasets()
        survived.add(bool(listed))
        assert all(rows_of(dataset, batch_size=100) == rows for dataset in listed), (phase, step)
        assert rows_of(client.prepare(all_of(source)), batch_size=100) == rows, (phase, step)
        client.gc(max_bytes=0)
        assert [path for path in stored_files(cache) if path.is_file()] == [], (phase, step)
    assert survived == {False, True}, "the points lie on both sides of the rename"
    assert not server.events("table_damaged")


@pytest.fixture
def small_disk(tmp_path):
    folder = tmp_path / "disk"
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", folder]
    if os.geteuid() != 0 or subprocess.run(mount, check=False).returncode:
        pytest.skip("mounting a small tmpfs needs root")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_full_disk_is_given_room_by_a_build_and_by_gc(small_disk, start_server, tmp_path):
    server = start_server(cache_dir=small_disk / "cache")
    client = calibfeed.Client(server.address)
    rows = token_file(source := tmp_path / "rows.jsonl", 100, 2048)
    for length in range(2040, 2046):
        client.prepare(all_of(source, seq_len=length))

    fill(small_disk, 0)  # Its upload is there, so the build itself meets the full disk.
    assert rows_of(client.prepare(all_of(source))) == rows
    (small_disk / "filler").unlink()
    other = token_file(source, 100, 2048, seed=1)
    fill(small_disk, 0)
    assert rows_of(client.prepare(all_of(source))) == other
    (small_disk / "filler").unlink()
    fill(small_disk, 0)
    assert client.gc().freed_bytes >= 2**20


def test_a_large_folder_is_still_a_hit_when_its_answer_cannot_be_remembered(
    small_disk, start_server, tmp_path
):
    rows = many_token_files(folder := tmp_path / "many")
    server, recipe = start_server(cache_dir=small_disk / "cache"), all_of(folder, dedupe=False)
    calibfeed.Client(server.address).prepare(recipe)
    server.stop()
    (answer,) = remembered_answers(server.cache_dir)
    answer.unlink()
    server.start()
    fill(small_disk, 0)
    table = calibfeed.Client(server.address).prepare(recipe)
    assert table.cache_hit and rows_of(table) == rows and not answer.exists()


def test_files_that_are_sent_together_make_room_for_each_other(small_disk, start_server, tmp_path):
    server = start_server(cache_dir=small_disk / "cache")
    with raw_stub(server) as stub:
        for seed in range(11):
            raw_upload(stub, random.Random(seed).randbytes(2**20))
    server.stop()  # A new server does not wait for the builds of these.
    (folder := tmp_path / "data").mkdir()
    first, *_ = (token_file(folder / f"{n}.jsonl", 128, 2048, n) for n in range(4))  # 1.8 MB each.
    table = calibfeed.Client(server.start().address).prepare(all_of(folder, num_samples=4))
    assert rows_of(table) == first[:4]


def test_a_full_disk_with_nothing_to_evict_fails_cleanly_at_any_point(
    small_disk, start_server, tmp_path
):
    source = tmp_path / "rows.jsonl"
    rows = token_file(source, 100, 2048)
    server = start_server(cache_dir=small_disk / "cache")
    client = calibfeed.Client(server.address)
    kept = token_file(tmp_path / "kept.jsonl")
    earlier = client.prepare(all_of(tmp_path / "kept.jsonl"))
    client.pin(earlier)
    client.gc(max_bytes=0)
    before = stored_files(server.cache_dir)

    upload, table = source.stat().st_size, 100 * 2048 * 4
    for free in (0, upload // 2, upload + 8192, upload + table // 2, upload + table):
        fill(small_disk, free)
        with pytest.raises(calibfeed.Unavailable, match="disk is full"):
            client.prepare(all_of(source))
        (server.cache_dir / "uploads" / file_digest(source)).unlink(missing_ok=True)
        assert stored_files(server.cache_dir) == before
        assert rows_of(earlier) == kept
        (small_disk / "filler").unlink()
    assert rows_of(client.prepare(all_of(source))) == rows


def test_a_flipped_byte_in_any_stored_file_is_mended_by_the_next_call(start_server, tmp_path):
    rows = token_file(tmp_path / "rows.jsonl")
    server = start_server()
    client = calibfeed.Client(server.address)
    dataset = client.prepare(all_of(tmp_path / "rows.jsonl"))
    rng = random.Random(0)
    table = server.cache_dir / "tables" / dataset.id
    (upload,) = (server.cache_dir / "uploads").iterdir()

    for paths in ([table / "table.arrow"], [table / "table.arrow", upload]):
        for path in paths:
            flip_byte(path, rng.randrange(path.stat().st_size))
        assert rows_of(dataset) == rows
    assert len(server.events("uploaded")) == 2

    server.stop()
    for path in (table / "manifest.json", *(server.cache_dir / "memo").iterdir()):
        flip_byte(path, rng.randrange(path.stat().st_size))
    server.start()
    assert rows_of(client.prepare(all_of(tmp_path / "rows.jsonl"))) == rows
    assert len(server.events("table_damaged")) == 3


def test_a_worker_whose_server_has_gone_ends_without_a_traceback(tmp_path):
    """Its standard input stays open, as it seems to for a moment on a busy machine."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    orders, theirs = socket.socketpair()
    command = [sys.executable, "-m", worker.__name__, str(theirs.fileno())]
    with orders, theirs, subprocess.Popen(command, pass_fds=[theirs.fileno()], **pipes) as process:
        process.stdout.close()
        without_torch = (Settings(cache_dir=tmp_path), False)
        for value in (without_torch, types.SimpleNamespace(run=operator.is_)):
            data = pickle.dumps(value)
            process.stdin.write(len(data).to_bytes(8, "little") + data)
        process.stdin.flush()
        assert (process.wait(), b"Traceback" in process.stderr.read()) == (0, False)
