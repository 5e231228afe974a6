"""The well-behaved jobs. Every batch is compared with rows that are known without calibfeed."""

import collections
import contextlib
import itertools
import json
import pydoc_data.topics
import random
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import calibfeed
from harness.jobs import all_of, token_file
from harness.models import SMOL, reference

JOBS = 4
WARM_UP_JOBS = 100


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


class Jobs:
    def __init__(self, folder):
        self.sources = make_sources(folder)
        self.counts = collections.Counter()
        self.counting = threading.Lock()
        self.writing = threading.Lock()
        self.last_ended = {}  # When each client last ended a job.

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
        rows, size = [row[:256] for row in source[1]], rng.choice([5, 16])
        if rng.random() < 0.5:  # So many rows that the later puts are stored without a worker.
            rows, size = [row[at : at + 2] for at in range(16) for row in rows[:30] if row[16:]], 48
        clients = [calibfeed.Client(server.address, timeout=120) for server in servers]
        name = f"live-{uuid.uuid4().hex}"
        writers = [client.writer(name, tokenizer=SMOL, seq_len=256) for client in clients]
        options = {"batch_size": rng.choice([1, 3, 8]), "dp_size": 2, "extra_columns": ["row_id"]}
        options |= rng.choice([{"layout": "strided"}, {"layout": "dynamic", "job": name}])
        loaders = [c.dataset(name).numpy(dp_rank=n, **options) for n in (0, 1) for c in clients]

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

    def warm_up(self, steady):
        def job(number):
            rng, source = random.Random(-number), self.sources[number % len(self.sources)]
            if number % 10:
                self.job(rng, steady, source)
            else:
                with self.writing:
                    self.live_job(rng, [steady] * 2, source)

        with ThreadPoolExecutor(JOBS) as pool:
            list(pool.map(job, range(WARM_UP_JOBS)))

    def run(self, seed, both, stop):
        rng = random.Random(seed)
        while not stop.is_set():
            try:
                servers, source = (
                    rng.sample(both, 2),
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
            self.last_ended[seed] = time.monotonic()
