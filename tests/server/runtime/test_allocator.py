"""The server reuses the pages of its messages, and still gives back what a burst took."""

import json
import os
import platform
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import calibfeed
from harness.jobs import python_hook
from harness.memory import private_bytes
from harness.server import wait_for
from harness.shares import numbered_rows, prepare

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc alone")

PROGRAM = """
import json, resource
import psutil
from calibfeed_server.runtime.allocator import keep_freed_memory

def faults(messages):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    held = [None] * messages  # A list that grew would leave small pieces between the messages.
    for number in range(messages):
        held[number] = b"x" * 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

keep_freed_memory()
start = psutil.Process().memory_info().rss
first, later = faults(8), sum(faults(8) for _ in range(10))
faults(200)
print(json.dumps([first, later, psutil.Process().memory_info().rss - start]))
"""

# On a signal, eight threads of the server hold 12 MiB each at the same time, and then free it.
BURST = """
import signal, threading
from calibfeed_server.runtime import allocator

allocator._TRIM_SECONDS = 0

def burst(*_):
    together = threading.Barrier(8)

    def hold():
        messages = [b"x" * 2**20 for _ in range(12)]
        together.wait()

    threads = [threading.Thread(target=hold) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    open({done!r}, "w").close()

signal.signal(signal.SIGUSR1, burst)
"""


def measured(**variables):
    command = [sys.executable, "-c", PROGRAM]
    return json.loads(subprocess.check_output(command, env=os.environ | variables))


def test_later_messages_reuse_pages_and_a_burst_is_given_back():
    first, later, kept = measured()
    assert later < first
    assert kept < 20 * 2**20


def test_a_server_gives_back_what_its_threads_have_freed(start_server, tmp_path, monkeypatch):
    for name in ("MALLOC_ARENA_MAX", "GLIBC_TUNABLES"):
        monkeypatch.delenv(name, raising=False)
    done = tmp_path / "done"
    server = start_server(env=python_hook(tmp_path / "hook", BURST.format(done=str(done))))
    before = private_bytes(server.process.pid)
    server.process.send_signal(signal.SIGUSR1)
    wait_for(done.exists)
    wait_for(lambda: private_bytes(server.process.pid) < before + 8 * 2**20, seconds=30)


def page_faults(server):
    """Of all the server's threads; field 10 of proc_pid_stat(5)."""
    return int(Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()[7])


def test_a_running_server_streams_without_faulting_in_new_pages(server, start_server):
    id = prepare(server, numbered_rows([2048] * 4)).id

    def faults_in_a_stream(**variables):
        own = start_server(cache_dir=server.cache_dir, env=variables)
        loader = calibfeed.Client(own.address).dataset(id).numpy(batch_size=8192, tail="pad")
        faults = []
        # The first pass warms up. Just after its start a server trims its heap, which costs the
        # next pass or two their pages.
        for _ in range(4):
            before = page_faults(own)
            assert sum(batch["input_ids"].size for batch in loader) == 8192 * 2048
            faults.append(page_faults(own) - before)
        return min(faults)

    # With this variable set, even to nothing, the server leaves malloc at its defaults.
    tuned, default = faults_in_a_stream(), faults_in_a_stream(GLIBC_TUNABLES="")
    assert 4 * tuned < default


def test_a_setting_in_the_environment_holds():
    first, later, _ = measured(MALLOC_TRIM_THRESHOLD_="0")
    assert later > 5 * first
