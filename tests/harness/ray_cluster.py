"""Real Ray nodes, for tests that run under tests/ray/run."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from harness.cluster import Relay
from harness.server import wait_for

HEAD, CLIENT_PORT = "127.0.0.1:6379", 10001
RAY_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "disabled",
    "RAY_memory_monitor_refresh_ms": "0",
    "GRPC_ENABLE_FORK_SUPPORT": "0",  # As on the head of deploy/ray-cluster.yaml.
    "RAY_CLIENT_RECONNECT_GRACE_PERIOD": "2",
    # A dead node is noticed in seconds.
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_failure_threshold": "3",
}
# Another job, which takes both of the cluster's CPUs until its standard input is closed.
_GREEDY_JOB = f"""
import sys, ray
ray.init({HEAD!r})
ray.get(ray.util.placement_group([{{"CPU": 1}}] * 2).ready())
print("taken", flush=True)
sys.stdin.read()
"""


def require_no_network():
    if [name for name, stats in psutil.net_if_stats().items() if stats.isup] != ["lo"]:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("Ray is started only without a network; run `make test-ray`")


@contextlib.contextmanager
def all_cpus_taken(env):
    require_no_network()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", _GREEDY_JOB]
    with subprocess.Popen(command, env=os.environ | env, **pipes) as job:
        assert "taken\n" in job.stdout
        yield


class Node:
    """A node with one core. Its workers see `env`, and its `name` as TEST_NODE."""

    def __init__(self, folder, name, env, *flags):
        require_no_network()
        self._log = Path(folder) / f"{name}.log"
        command = [Path(sys.executable).with_name("ray"), "start", "--block", "--num-cpus=1"]
        command += ["--disable-usage-stats", "--object-store-memory=100000000", *flags]
        env = os.environ | RAY_ENV | env | {"TEST_NODE": name, "PYTHONUNBUFFERED": "1"}
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(command, env=env, cwd=folder, stdout=log, stderr=log)

    def started(self):
        def up():
            assert self._process.poll() is None, self._log.read_text()[-3000:]
            return "Ray runtime started" in self._log.read_text()

        wait_for(up)
        return self

    def processes(self):
        root = psutil.Process(self._process.pid)
        return [root, *root.children(recursive=True)]

    def kill_titled(self, word):
        """Ends the node's processes that have this word in their title, and counts them."""
        count = 0
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                if word in " ".join(process.cmdline()):
                    process.kill()
                    count += 1
        return count

    def kill(self):
        """Ends all of the node's processes at once, as a machine that fails does."""
        if self._process.poll() is None:
            for process in self.processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self._process.wait()


class Tap(Relay):
    """A relay that keeps what passes through it, in either direction."""

    def __init__(self, target_port):
        super().__init__(target_port)
        self._streams = []

    def seen(self):
        return b"\n".join(map(bytes, self._streams))

    def _pump(self, source, sink):
        self._streams.append(stream := bytearray())
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                stream += data
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)
