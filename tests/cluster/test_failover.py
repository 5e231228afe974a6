"""Ranks in their own processes, while replicas die and links are cut."""

import hashlib
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import calibfeed
from harness.jobs import all_of

pytestmark = pytest.mark.slow

# Far more than gRPC's windows hold, so that streams are really cut in the middle.
ROWS, LENGTH, BATCH = 12288, 2048, 16

# Takes so many batches for each line of input, and prints what it got.
RANK = """
import hashlib, itertools, json, sys
import calibfeed
server, id, options = sys.argv[1:]
dataset = calibfeed.Client(server, timeout=300).dataset(id)
batches = iter(dataset.numpy(extra_columns=["row_id"], **json.loads(options)))
for line in sys.stdin:
    print(json.dumps([
        [batch["row_id"].ravel().tolist(), hashlib.sha256(batch["input_ids"]).hexdigest()]
        for batch in itertools.islice(batches, int(line))
    ]), flush=True)
"""


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    ids = np.random.default_rng(0).integers(100, 49_000, (ROWS, LENGTH))
    path = tmp_path_factory.mktemp("table") / "rows.parquet"
    column = pa.ListArray.from_arrays(np.arange(ROWS + 1) * LENGTH, ids.ravel().astype(np.int32))
    pq.write_table(pa.table({"input_ids": column}), path, row_group_size=256)
    return path, ids


class Rank:
    def __init__(self, address, id, prefix=(), **options):
        options = json.dumps({"batch_size": BATCH, **options})
        command = [*prefix, sys.executable, "-c", RANK, address, id, options]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.batches = []

    def ask(self, count):
        print(count, file=self.process.stdin, flush=True)

    def collect(self):
        line = self.process.stdout.readline()
        assert line, "the rank has failed"
        self.batches += json.loads(line)

    def rows(self, ids):
        """The row ids of each batch, after checking its tokens."""
        for rows, digest in self.batches:
            assert hashlib.sha256(ids[rows]).hexdigest() == digest
        return [rows for rows, _ in self.batches]


@pytest.fixture
def start_rank():
    ranks = []

    def start(*arguments, **options):
        ranks.append(Rank(*arguments, **options))
        return ranks[-1]

    yield start
    for rank in ranks:
        rank.process.kill()
        rank.process.communicate()


def advance(ranks, count, meanwhile=lambda: None):
    for rank in ranks:
        rank.ask(count)
    meanwhile()
    for rank in ranks:
        rank.collect()


def through_a_kill_and_a_rolling_restart(ranks, replicas):
    advance(ranks, 4)
    assert all(replica.events("fetch") for replica in replicas), "ranks spread over the replicas"
    advance(ranks, 20, replicas[0].kill)
    replicas[0].start()
    for replica in reversed(replicas):
        advance(ranks, 20, lambda replica=replica: replica.process.send_signal(signal.SIGTERM))
        assert replica.stop() == 0
        replica.start()
    advance(ranks, ROWS)


@pytest.fixture
def cluster(start_replica, table):
    replicas = [start_replica(drain_seconds=0.5) for _ in range(2)]
    id = calibfeed.Client(replicas[0].address).prepare(all_of(table[0])).id
    return replicas, ",".join(replica.address for replica in replicas), id


def test_sixteen_static_ranks_get_an_undisturbed_runs_tensors(cluster, table, start_rank):
    replicas, address, id = cluster
    halves = {
        "contiguous": np.arange(ROWS).reshape(2, -1),
        "strided": np.arange(ROWS).reshape(-1, 2).T,
    }
    plans = [(layout, dp_rank) for layout in halves for dp_rank in (0, 1)] * 4
    ranks = [start_rank(address, id, layout=lay, dp_rank=r, dp_size=2) for lay, r in plans]
    through_a_kill_and_a_rolling_restart(ranks, replicas)
    for rank, (layout, dp_rank) in zip(ranks, plans, strict=True):
        assert rank.rows(table[1]) == halves[layout][dp_rank].reshape(-1, BATCH).tolist()
    for replica in replicas:
        assert any(event["step"] for event in replica.events("fetch")), "streams were resumed"
    assert sum(len(replica.events("build_started")) for replica in replicas) == 1


def test_sixteen_dynamic_ranks_agree_and_get_every_row_once(cluster, table, start_rank):
    replicas, address, id = cluster
    options = {"layout": "dynamic", "job": "failover", "dp_size": 4}
    ranks = [start_rank(address, id, dp_rank=rank // 4, **options) for rank in range(16)]
    through_a_kill_and_a_rolling_restart(ranks, replicas)
    got = [rank.rows(table[1]) for rank in ranks]
    assert all(got[rank] == got[rank // 4 * 4] for rank in range(16))
    assert sorted(row for group in got[::4] for batch in group for row in batch) == [*range(ROWS)]


class Link:
    """Two network namespaces and a cable. Its addresses are loopback ones, and lead nowhere."""

    SERVER, WORKER = "127.77.0.1", "127.77.0.2"

    def __init__(self):
        self.spaces = {
            end: f"calibfeed-{uuid.uuid4().hex[:8]}" for end in (self.SERVER, self.WORKER)
        }

    def inside(self, end):
        return ["ip", "netns", "exec", self.spaces[end]]

    def run(self, end, command):
        subprocess.run([*self.inside(end), "sh", "-ec", command], check=True)

    def lay(self):
        for space in self.spaces.values():
            subprocess.run(["ip", "netns", "add", space], check=True)
        peer = f"peer name cable netns {self.spaces[self.WORKER]}"
        self.run(self.SERVER, f"ip link add cable type veth {peer}")
        for end in self.spaces:
            self.run(end, "echo 1 > /proc/sys/net/ipv4/conf/cable/route_localnet")
            self.run(end, f"ip address add {end}/24 scope global dev cable; ip link set cable up")

    def remove(self):
        for space in self.spaces.values():
            subprocess.run(["ip", "netns", "delete", space], check=False)


@pytest.fixture
def link():
    if os.geteuid() != 0 or not shutil.which("ip"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs root and iproute2")
    link = Link()
    try:
        link.lay()
        yield link
    finally:
        link.remove()


def test_a_worker_behind_a_link_cut_for_ten_seconds_finishes(link, start_server, table, start_rank):
    builder = start_server()
    id = calibfeed.Client(builder.address).prepare(all_of(table[0])).id
    server = start_server(
        cache_dir=builder.cache_dir, listen=f"{link.SERVER}:0", prefix=link.inside(link.SERVER)
    )
    layouts = [{}, {"layout": "dynamic", "job": "cut"}]
    ranks = [start_rank(server.address, id, link.inside(link.WORKER), **each) for each in layouts]
    advance(ranks, 4)
    link.run(link.SERVER, "ip link set cable down")

    def restore():
        time.sleep(10)
        answered, _, _ = select.select([rank.process.stdout for rank in ranks], [], [], 0)
        assert not answered, "nothing crosses a cut link"
        link.run(link.SERVER, "ip link set cable up")

    advance(ranks, ROWS, restore)
    for rank in ranks:
        assert rank.rows(table[1]) == np.arange(ROWS).reshape(-1, BATCH).tolist()
