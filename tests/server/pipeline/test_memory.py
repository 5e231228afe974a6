"""A large table is filtered and sampled without holding it, or any wider copy of it, in memory."""

import json
import random
import re
from pathlib import Path

import pyarrow as pa
import pytest

import calibfeed
from calibfeed_server.runtime.settings import MIB
from harness.models import SMOL
from harness.tables import build

pytestmark = pytest.mark.slow

ROWS = 2155
OPTIONS = {"seq_len": 2048, "fit": "full", "dedupe": True, "max_token_share": 0.5}


def records(form, count=4000):
    """A fifth are too short."""
    rng = random.Random(0)
    words = ["the", "of", "water", "light", "small", "runs", "under", "green", "seven", "house"]
    for number in range(count):
        length = 2200 if number % 5 else 300
        if form == "text":
            yield {"text": " ".join(rng.choices(words, k=length))}
        else:
            yield {"input_ids": rng.choices(range(49152), k=length)}


def memory(process, field):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+) kB", status)[1]) * 1024


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux")
@pytest.mark.parametrize(("form", "sources"), [("text", 1), ("input_ids", 1), ("input_ids", 2)])
def test_the_workers_peak_memory_grows_by_less_than_200_mib(start_server, tmp_path, form, sources):
    paths = [tmp_path / f"{number}.jsonl" for number in range(sources)]
    for number, path in enumerate(paths):
        mine = list(records(form))[number::sources]
        path.write_text("".join(json.dumps(record) + "\n" for record in mine))
    server = start_server(workers=1, cores=1)  # So that no other process maps its chunks.
    with calibfeed.Client(server.address) as client:
        client.prepare(
            calibfeed.Recipe(calibfeed.Source(rows=["a"]), tokenizer=SMOL, num_samples=1)
        )
        worker = max(server.workers(), key=lambda process: memory(process, "VmRSS"))
        # Loading the tokenizer set a peak of its own, under which a build could hide.
        Path(f"/proc/{worker.pid}/clear_refs").write_text("5")
        before = memory(worker, "VmRSS")
        recipe = calibfeed.Recipe(paths, tokenizer=SMOL, num_samples=ROWS, **OPTIONS)
        report = client.prepare(recipe).report
    growth = memory(worker, "VmHWM") - before
    print(f"{form}: peak resident memory grew by {growth / MIB:.0f} MiB")
    assert report["tokens"] == ROWS * 2048 and report["dropped"]["too_short"] > 500
    assert growth < 200 * MIB


@pytest.mark.parametrize("form", ["text", "input_ids"])
def test_arrows_peak_memory_is_less_than_100_mib(form):
    default = pa.default_memory_pool()
    pa.set_memory_pool(counting := pa.proxy_memory_pool(default))
    try:
        report = build(records(form), SMOL, num_samples=ROWS, **OPTIONS).report
    finally:
        pa.set_memory_pool(default)
    print(f"{form}: Arrow's peak was {counting.max_memory() / MIB:.1f} MiB")
    assert report["tokens"] == ROWS * 2048
    assert counting.max_memory() < 100 * MIB
