"""What a build costs a real server's worker."""

import re
import sys
from pathlib import Path

import pytest

from calibfeed import Client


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
