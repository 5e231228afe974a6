"""The memory that a build or a transfer costs real processes."""

import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import psutil
import pytest

from calibfeed import Client


def private_bytes(pid):
    """A process's resident memory, without the pages of mapped files."""
    memory = psutil.Process(pid).memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def peak_of_build(server, recipe):
    """The dataset, and the only worker's resident MiB before it and at its peak."""
    if sys.platform != "linux":
        pytest.skip("peak memory is read from /proc")
    (worker,) = server.workers()
    proc = Path(f"/proc/{worker.pid}")
    before = worker.memory_info().rss / 1024**2
    (proc / "clear_refs").write_text("5")
    with Client(server.address) as client:
        dataset = client.prepare(recipe)
    peak = int(re.search(r"VmHWM:\s*(\d+)", (proc / "status").read_text())[1]) / 1024
    return dataset, before, peak


def growth_during(work, server):
    """The most bytes that this process and the server each gain, without pages of mapped files."""
    if sys.platform != "linux":
        pytest.skip("peak memory is read from /proc")

    def private():
        return np.array([private_bytes(pid) for pid in (os.getpid(), server.process.pid)])

    before = peak = private()
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(work)
        while not wait([running], timeout=0.01).done:
            peak = np.maximum(peak, private())
        running.result()
    return peak - before
