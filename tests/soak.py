"""`make soak`: mixed jobs against two servers on one small cache, with random kills.

One server is killed again and again, and so are its workers. The other is never touched, and its
memory must stay level. Some jobs write a live table through both. Every batch is compared with rows
that are known without calibfeed.

A worker grows once, by about 85 MiB, when its first text makes it load the fast engine. So the
untouched server has a single worker, and the clock starts after a fixed amount of work on it.
"""

import argparse
import collections
import contextlib
import itertools
import json
import logging
import os
import pydoc_data.topics
import random
import statistics
import sys
import tempfile
import threading
import time
import uuid
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

import calibfeed
from harness.jobs import all_of, token_file
from harness.models import SMOL, reference
from harness.server import Server

MIB = 2**20
CACHE_SIZE = 12 * MIB
JOBS = 4
WARM_UP_JOBS = 100
LEVEL = 1.10
EVENTS = {"build_finished": "builds", "evicted": "evictions", "table_damaged": "damaged tables"}


def make_sources(folder):
    """Files of tokens and of text, and their rows. Together they are several times the cache."""
    sources = []
    for seed in range(10):
        path = folder / f"tokens-{seed}.jsonl"
        sources.append((path, token_file(path, 48 + 8 * seed, 1024, seed)))
    texts = sorted(pydoc_data.topics.topics.values())
    for part in range(2):
        path = folder / f"text-{part}.jsonl"
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts[part::2]))
        sources.append((path, reference(SMOL)(texts[part::2]).input_ids))
    return sources


class Soak:
    def __init__(self, folder, seconds):
        self.sources = make_sources(folder)
        flags = {"cache_dir": folder / "cache", "cache_size": CACHE_SIZE, "job_idle_seconds": 120}
        self.steady = Server(folder / "steady", workers=1, **flags)
        self.victim = Server(folder / "victim", **flags)
        self.seconds = seconds
        self.stop = threading.Event()
        self.counts = collections.Counter()
        self.counting = threading.Lock()
        self.writing = threading.Lock()
        self.memory = {"server": [], "worker": []}

    def count(self, what, number=1):
        with self.counting:
            self.counts[what] += number

    def read(self, loader, expected, most=None):
        """The ids of the rows that came, each checked."""
        seen = []
        for batch in itertools.islice(loader, most):
            columns = batch["row_id"].ravel(), batch["input_ids"], batch["attention_mask"]
            for number, ids, mask in zip(*columns, strict=True):
                assert ids[mask == 1].tolist() == expected[number], "a wrong batch"
                seen.append(int(number))
            self.count("batches checked")
        return seen

    def job(self, rng, server, source):
        path, rows = source
        seq_len = rng.choice([64, 256, 512, 1024])
        expected = [row[:seq_len] for row in rows]
        client = calibfeed.Client(server.address, timeout=120)
        dataset = client.prepare(all_of(path, seq_len=seq_len))
        options = {
            "batch_size": rng.choice([1, 3, 8]),
            "dp_size": rng.randint(1, 4),
            "layout": rng.choice(["contiguous", "strided", "balanced", "dynamic"]),
            "order": rng.choice(["stored", "shuffled"]),
            "extra_columns": ["row_id"],
        }
        if options["layout"] == "dynamic":
            options["job"] = uuid.uuid4().hex
        loaders = [dataset.numpy(dp_rank=rank, **options) for rank in range(options["dp_size"])]
        self.read(loaders[0], expected, most=1)  # As quantizers do: peek, and start again.
        if rng.random() < 0.05:
            client.gc(max_bytes=0)
        seen = [number for loader in loaders for number in self.read(loader, expected)]
        assert sorted(seen) == list(range(len(rows))), "rows were lost or repeated"
        self.count("jobs finished")

    def live_job(self, rng, servers, source):
        """Two writers put every key, so each is repeated, while the ranks of two groups read."""
        rows = [row[:256] for row in source[1]]
        clients = [calibfeed.Client(server.address, timeout=120) for server in servers]
        name = f"live-{uuid.uuid4().hex}"
        writers = [client.writer(name, tokenizer=SMOL, seq_len=256) for client in clients]
        options = {"batch_size": rng.choice([1, 3, 8]), "dp_size": 2, "extra_columns": ["row_id"]}
        options |= rng.choice([{"layout": "strided"}, {"layout": "dynamic", "job": name}])
        loaders = [c.dataset(name).numpy(dp_rank=n, **options) for n in (0, 1) for c in clients]
        size = rng.choice([5, 16])

        def write(writer):
            parts = [(at, rows[at : at + size]) for at in range(0, len(rows), size)]
            reports = [writer.put({"input_ids": part}, key=str(at)) for at, part in parts]
            assert [report.first_row for report in reports] == [at for at, _ in parts]
            self.count("puts", len(parts))

        with ThreadPoolExecutor(len(loaders) + len(writers)) as pool:
            readings = [pool.submit(self.read, loader, rows) for loader in loaders]
            try:
                list(pool.map(write, writers))
            finally:
                table = rng.choice(writers).seal()
            first, first_again, second, second_again = (each.result() for each in readings)
        assert (first, second) == (first_again, second_again), "a group's ranks disagree"
        assert sorted(first + second) == list(range(len(rows))), "rows were lost or repeated"
        self.read(table.numpy(dp_size=1, extra_columns=["row_id"]), rows)
        with contextlib.suppress(calibfeed.NotFound):  # The answer to a first try may be lost.
            clients[0].remove(name)
        self.count("live tables sealed")

    def warm_up(self):
        def job(number):
            rng, source = random.Random(-number), self.sources[number % len(self.sources)]
            if number % 10:
                self.job(rng, self.steady, source)
            else:
                with self.writing:
                    self.live_job(rng, [self.steady] * 2, source)

        with ThreadPoolExecutor(JOBS) as pool:
            list(pool.map(job, range(WARM_UP_JOBS)))

    def run_jobs(self, seed):
        rng = random.Random(seed)
        while not self.stop.is_set():
            try:
                servers, source = (
                    rng.sample([self.steady, self.victim], 2),
                    rng.choice(self.sources),
                )
                # One at a time, since equal rows are sealed into one table, which a job removes.
                if rng.random() < 0.1 and self.writing.acquire(blocking=False):
                    try:
                        self.live_job(rng, servers, source)
                        self.count("live tables on both")
                    finally:
                        self.writing.release()
                else:
                    self.job(rng, servers[0], source)
            except calibfeed.CalibfeedError as error:
                # Two kills of one build's worker fail that build. Nothing else may fail.
                if "ended with SIGKILL" not in str(error):
                    raise
                self.count("builds failed by kills")

    def kill_things(self, seed):
        rng = random.Random(seed)
        while not self.stop.wait(rng.uniform(3, 15)):
            if rng.random() < 0.5 and (workers := self.victim.workers()):
                with contextlib.suppress(psutil.NoSuchProcess):  # The pool ends spare ones.
                    rng.choice(workers).kill()
                    self.count("workers killed")
            else:
                self.victim.kill()
                self.victim.start()
                self.count("servers killed")

    def watch_memory(self, _):
        def private(process):
            info = process.memory_info()
            return (info.rss - getattr(info, "shared", 0)) / MIB

        while not self.stop.wait(1):
            self.memory["server"].append(private(psutil.Process(self.steady.process.pid)))
            with contextlib.suppress(psutil.NoSuchProcess):  # A spare one comes and goes.
                worker = min(self.steady.workers(), key=psutil.Process.create_time)
                self.memory["worker"].append(private(worker))

    def run(self):
        tasks = [*[self.run_jobs] * JOBS, self.kill_things, self.watch_memory]
        try:
            self.steady.start()
            self.warm_up()
            self.victim.start()
            with ThreadPoolExecutor(len(tasks)) as pool:
                futures = [pool.submit(task, seed) for seed, task in enumerate(tasks)]
                for future in futures:
                    future.add_done_callback(lambda _: self.stop.set())
                try:
                    self.stop.wait(self.seconds)
                finally:
                    self.stop.set()
            for future in futures:
                future.result()
            return calibfeed.Client(self.steady.address).gc().used_bytes
        finally:
            for server in (self.steady, self.victim):
                if server.process:
                    server.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    seconds = parser.parse_args().seconds
    warnings.filterwarnings("ignore", message=".*[Pp]adding")
    logging.getLogger("calibfeed").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CALIBFEED_CACHE_DIR"] = str(Path(folder) / "client")
        soak = Soak(Path(folder), seconds)
        started = time.monotonic()
        used = soak.run()
        for event, name in EVENTS.items():
            soak.count(name, len(soak.steady.events(event) + soak.victim.events(event)))
        _, found, rest = (soak.steady.log() + soak.victim.log()).partition("Traceback")
        problems = [f"an internal error: {found}{rest[:3000]}"] if found else []
    warm_up = time.monotonic() - started - seconds
    print(f"{seconds:.0f} s, and {warm_up:.0f} s to warm up and stop, on {os.cpu_count()} cores")
    print("no wrong batch, no row lost or repeated")
    for name, number in sorted(soak.counts.items()):
        print(f"{name:24}{number:>10,}")
    for name, samples in soak.memory.items():
        quarter = len(samples) // 4
        early, late = (statistics.median(samples[n * quarter :][:quarter]) for n in (1, 3))
        print(f"{name + ', MiB':24}{early:10.1f} in the second quarter, {late:.1f} in the last")
        problems += [f"the {name}'s memory grew"] * (late > early * LEVEL)
    problems += ["the cache is above its limit"] * (used > CACHE_SIZE)
    problems += ["a damaged table"] * bool(soak.counts["damaged tables"])
    kills = soak.counts["servers killed"] + soak.counts["workers killed"]
    problems += ["nothing was killed"] * (not kills)
    problems += ["no live table was written"] * (not soak.counts["live tables on both"])
    problems += ["nothing was evicted"] * (not soak.counts["evictions"])
    sys.exit("Failed: " + "; ".join(problems) if problems else 0)


if __name__ == "__main__":
    main()
