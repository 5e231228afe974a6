"""`make soak`: mixed jobs against two servers on one small cache, among faults of every kind.

One server and its workers are killed and frozen. The other has the callers that misbehave, and
its memory must stay level. A third, apart from the jobs, has the faults of disk and Valkey.

A worker grows once, by about 85 MiB, when its first text makes it load the fast engine. So the
steady server has a single worker, and the clock starts after a fixed amount of work on it.
"""

import argparse
import collections
import contextlib
import functools
import logging
import os
import random
import statistics
import sys
import tempfile
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

import calibfeed
from harness.jobs import python_hook
from harness.memory import private_bytes
from harness.server import Server
from soak import callers, faults, parts
from soak.jobs import JOBS, Jobs

MIB = 2**20
CACHE_SIZE = 12 * MIB
# The memory that is allowed in the end. In the first minutes the server's caches are still filling.
LEVEL, EARLY_LEVEL, SETTLED_SECONDS = 1.10, 1.30, 480
HUNG_SECONDS = 120
# So that the samples show the memory in use, and not how long ago free memory was given back.
TRIM_OFTEN = "from calibfeed_server.runtime import allocator; allocator._TRIM_SECONDS = 1"
EVENTS = {"build_finished": "builds", "evicted": "evictions", "table_damaged": "damaged tables"}
EVENTS |= {"worker_frozen": "frozen workers replaced", "lease_taken_over": "builds taken over"}


class Soak:
    def __init__(self, folder, wanted):
        self.folder, self.wanted = folder, wanted
        self.jobs = Jobs(folder)
        flags = {"cache_dir": folder / "cache", "cache_size": CACHE_SIZE, "job_idle_seconds": 120}
        flags |= {**callers.FLAGS, "frozen_seconds": parts.FROZEN_SECONDS}
        hook = python_hook(folder / "hook", TRIM_OFTEN)
        self.steady = Server(folder / "steady", workers=1, env=hook, **flags)
        self.victim = Server(folder / "victim", **flags)
        self.servers = [self.steady, self.victim]
        self.stop = threading.Event()
        self.faults = collections.Counter()
        self.memory = {"server": [], "worker": []}
        self.longest_job = 0.0

    def count_fault(self, kind):
        with self.jobs.counting:
            self.faults[kind] += 1
            if self.faults.total() >= self.wanted and all(self.faults.values()):
                self.stop.set()

    def watch(self):
        def private(process):
            return private_bytes(process.pid) / MIB

        while not self.stop.wait(1):
            self.memory["server"].append(private(self.steady.process))
            with contextlib.suppress(psutil.NoSuchProcess):  # A spare one comes and goes.
                self.memory["worker"].append(max(map(private, self.steady.workers()), default=0))
            waited = time.monotonic() - min(self.jobs.last_ended.values())
            self.longest_job = max(self.longest_job, waited)
            assert waited < HUNG_SECONDS, "a caller hangs"

    def run(self):
        with contextlib.ExitStack() as stack:
            stack.callback(self.steady.start().stop)
            self.jobs.warm_up(self.steady)
            misbehaving = callers.Callers(self.steady, self.folder)
            for kind in faults.kinds_of(misbehaving):
                getattr(misbehaving, kind)(random.Random(kind))
            stack.callback(self.victim.start().kill)
            # Each with its mean pause between two faults.
            makers = {misbehaving: 0, stack.enter_context(parts.Processes(self.victim)): 2}
            if os.geteuid() == 0:
                (self.folder / "storage").mkdir()
                storage = stack.enter_context(parts.Storage(self.folder / "storage"))
                makers[storage], self.servers = 0.5, [*self.servers, storage.server]
            else:
                print("The faults of disk and Valkey are left out, since mounting needs root.")
            self.faults.update({kind: 0 for maker in makers for kind in faults.kinds_of(maker)})
            self.jobs.last_ended = dict.fromkeys(range(JOBS), time.monotonic())
            both, inject = (
                self.servers[:2],
                functools.partial(faults.inject, count=self.count_fault),
            )
            with ThreadPoolExecutor(JOBS + len(makers) + 1) as pool:
                futures = [pool.submit(self.jobs.run, n, both, self.stop) for n in range(JOBS)]
                futures += [pool.submit(inject, m, self.stop, pause=s) for m, s in makers.items()]
                futures.append(pool.submit(self.watch))
                for future in futures:
                    future.add_done_callback(lambda _: self.stop.set())
                try:
                    self.stop.wait()
                finally:
                    self.stop.set()
            for future in futures:
                future.result()
            return calibfeed.Client(self.steady.address).gc().used_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    warnings.filterwarnings("ignore", message=".*[Pp]adding")
    logging.getLogger("calibfeed").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CALIBFEED_CACHE_DIR"] = str(Path(folder) / "client")
        os.environ["CALIBFEED_AUTH_TOKEN"] = callers.TOKEN
        soak, started = Soak(Path(folder), parser.parse_args().faults), time.monotonic()
        used, counts = soak.run(), soak.jobs.counts
        for event, name in EVENTS.items():
            counts[name] = sum(len(server.events(event)) for server in soak.servers)
        _, found, rest = "".join(server.log() for server in soak.servers).partition("Traceback")
        problems = [f"an internal error: {found}{rest[:3000]}"] if found else []
    seconds = time.monotonic() - started
    print(f"{soak.faults.total():,} faults in {seconds:.0f} s, on {os.cpu_count()} cores")
    print(f"no wrong batch, no row lost or repeated, no job over {soak.longest_job + 1:.0f} s")
    for name, number in [*sorted(soak.faults.items()), *sorted(counts.items())]:
        print(f"{name.replace('_', ' '):32}{number:>10,}")
    server, worker = soak.memory["server"], soak.memory["worker"]
    quarter, level = len(server) // 4, LEVEL if seconds > SETTLED_SECONDS else EARLY_LEVEL
    levels = {
        "server": (*(statistics.median(server[n * quarter :][:quarter]) for n in (1, 3)), level),
        # A worker that has replaced another is small until its first text.
        "worker": (max(worker[: 2 * quarter]), max(worker[2 * quarter :]), LEVEL),
    }
    for name, (early, late, most) in levels.items():
        print(f"{name + ', MiB':32}{early:10.1f} in the first half, {late:.1f} in the end")
        problems += [f"the {name}'s memory grew"] * (late > early * most)
    problems += ["the cache is above its limit"] * (used > CACHE_SIZE)
    problems += ["a damaged table"] * bool(counts["damaged tables"])
    problems += ["no live table was written"] * (not counts["live tables on both"])
    problems += ["nothing was evicted"] * (not counts["evictions"])
    sys.exit("Failed: " + "; ".join(problems) if problems else 0)


if __name__ == "__main__":
    main()
