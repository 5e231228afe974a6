"""`make soak-latency`: a well-behaved caller's first batch, idle and while others misbehave."""

import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import numpy as np

import calibfeed
from harness.jobs import all_of, token_file
from harness.server import Server
from soak import callers, faults

SECONDS = 40
MISBEHAVING = 2


def misbehave(server, folder, stop, done):
    folder.mkdir()

    def count(kind):
        with done.get_lock():
            done.value += 1

    faults.inject(callers.Callers(server, folder), stop, count)


def first_batches(address, recipe, rows):
    """The milliseconds from a call of `prepare` to the first batch, for a cached table."""
    times, end = [], time.monotonic() + SECONDS
    client = calibfeed.Client(address, auth_token=callers.TOKEN)
    while (start := time.monotonic()) < end:
        batch = next(iter(client.prepare(recipe).numpy(batch_size=8)))
        times.append(1000 * (time.monotonic() - start))
        assert batch["input_ids"].tolist() == rows[:8]
        time.sleep(0.02)
    return np.percentile(times, [50, 99]), len(times)


def main(folder):
    os.environ["CALIBFEED_CACHE_DIR"] = str(folder / "client")
    rows = token_file(folder / "rows.jsonl", 128, 2048)
    server = Server(folder / "server", cache_size="64MiB", **callers.FLAGS).start()
    context = multiprocessing.get_context("spawn")
    stop, done = context.Event(), context.Value("i")
    place = Server(folder / "server", listen=server.address)
    others = [
        context.Process(target=misbehave, args=(place, folder / str(n), stop, done))
        for n in range(MISBEHAVING)
    ]
    try:
        arguments = server.address, all_of(folder / "rows.jsonl"), rows
        calibfeed.Client(server.address, auth_token=callers.TOKEN).prepare(arguments[1])
        idle, idle_calls = first_batches(*arguments)
        for process in others:
            process.start()
        while done.value < MISBEHAVING and all(process.is_alive() for process in others):
            time.sleep(0.1)
        busy, busy_calls = first_batches(*arguments)
    finally:
        stop.set()
        for process in filter(lambda process: process.pid, others):
            process.join()
        server.stop()
    assert not any(process.exitcode for process in others), "a misbehaving caller's check failed"
    print(f"idle: median {idle[0]:.1f} ms, 99th percentile {idle[1]:.1f} ms, {idle_calls} calls")
    print(f"busy: median {busy[0]:.1f} ms, 99th percentile {busy[1]:.1f} ms, {busy_calls} calls")
    print(f"{busy[1] / idle[1]:.1f} times the idle percentile, during {done.value} faults")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
