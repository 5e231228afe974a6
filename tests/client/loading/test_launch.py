"""Ranks of one launch that get different tables are told, and nobody else is."""

import collections
import json
import os
import sys
import time
import uuid

import pytest

import calibfeed
from calibfeed.contract.wire.recipes import encode_recipe
from calibfeed.loading import launch
from calibfeed.prepare.staging import StagingArea
from calibfeed.v1 import dataset_pb2
from harness import launches
from harness.commands import run
from harness.launches import grow, run_rank, slurm
from harness.ports import free_ports
from harness.words import as_text, word_rows, write_words


@pytest.fixture
def source(tmp_path):
    return write_words(tmp_path / "growing.jsonl", word_rows(900, 4))


class Process:
    """A rank in this process, with the variables and the memory that its own would have."""

    def __init__(self, client, caplog, env):
        self.client, self.caplog, self.env = client, caplog, env
        self.memory = {"_PROCESS": uuid.uuid4().hex[:16], "_held_back": {}}
        self.memory["_prepared"] = collections.Counter()

    def warnings(self, recipe, **options):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in self.env.items():
                patch.setenv(name, value)
            for name, value in self.memory.items():
                patch.setattr(launch, name, value)
            self.caplog.clear()
            self.table = self.client.prepare(recipe)
            self.table.numpy(**options), self.table.numpy(**options)
        return [line for line in self.caplog.messages if "launch" in line]


@pytest.fixture
def process(client, caplog):
    return lambda env: Process(client, caplog, env)


def torchrun(rank, run_id="sweep", **more):
    rendezvous = {"MASTER_ADDR": "node-1", "MASTER_PORT": "29500", "WORLD_SIZE": "2"}
    own = {"TORCHELASTIC_RUN_ID": run_id, "TORCHELASTIC_RESTART_COUNT": "0", "RANK": str(rank)}
    return rendezvous | own | more


SHELL = {"SLURM_JOB_ID": "7001", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "1"}
PLAIN = [{"RANK": str(rank), "WORLD_SIZE": "2"} for rank in range(2)]
PAIRS = {
    "one step": (slurm(0), slurm(1), True),
    "one run id": (torchrun(0), torchrun(1), True),
    "one run id over two steps": (slurm(0) | torchrun(0), slurm(0, step="1") | torchrun(1), True),
    "torchrun in a job": (SHELL | torchrun(0, "none"), SHELL | torchrun(1, "none"), True),
    "the default run id": (torchrun(0, "none"), torchrun(1, "none"), False),
    "no launcher": (*PLAIN, False),
    "another launcher in a shell": (SHELL | PLAIN[0], SHELL | PLAIN[1], False),
    "another job": (slurm(0), slurm(1, job="7002"), False),
    "another step": (slurm(0), slurm(1, step="1"), False),
    "a requeued job": (slurm(0), slurm(1, SLURM_RESTART_COUNT="1"), False),
    "another cluster": (slurm(0), slurm(1, SLURM_CLUSTER_NAME="b"), False),
    "another run id": (torchrun(0), torchrun(1, "other"), False),
    "a restart": (torchrun(0), torchrun(1, TORCHELASTIC_RESTART_COUNT="1"), False),
    "one run id elsewhere": (torchrun(0), torchrun(1, MASTER_ADDR="node-2"), False),
    "the same rank": (slurm(1), slurm(1), False),
}


@pytest.mark.parametrize("pair", PAIRS)
def test_only_two_ranks_of_one_launch_are_compared(process, recipe, source, pair):
    first, second, warned = PAIRS[pair]
    first, second = process(first), process(second)
    assert first.warnings(recipe(source)) == []
    grow(source)
    warnings = second.warnings(recipe(source))
    assert len(warnings) == warned
    assert all(first.table.id in line and second.table.id in line for line in warnings)


def test_equal_tables_and_other_recipes_are_no_news(process, recipe, source):
    process(slurm(0)).warnings(recipe(source))
    second = process(slurm(1))
    assert second.warnings(recipe(source)) == second.warnings(recipe(source, seq_len=2)) == []


@pytest.mark.parametrize(("options", "warned"), [({"dp_size": 1}, 0), ({"group_size": 2}, 1)])
def test_one_path_may_hold_each_nodes_own_data(process, recipe, source, options, warned):
    process(slurm(0)).warnings(recipe(source), **options)
    write_words(source, word_rows(950, 4))
    assert len(process(slurm(1)).warnings(recipe(source), **options)) == warned


def test_other_rows_in_memory_are_another_recipe(process, recipe, source):
    def mix(first):
        return recipe([calibfeed.Source(rows=map(as_text, word_rows(first, 4))), source])

    process(slurm(0)).warnings(mix(10))
    second = process(slurm(1))
    assert second.warnings(mix(30)) == []
    grow(source)
    assert len(second.warnings(mix(10))) == 1


def test_a_rank_may_prepare_again_on_a_grown_file(process, recipe, source):
    first, second = process(slurm(0)), process(slurm(1))
    assert first.warnings(recipe(source)) == []
    grow(source)
    assert first.warnings(recipe(source)) == second.warnings(recipe(source)) == []
    grow(source)
    assert second.warnings(recipe(source)) == first.warnings(recipe(source)) == []


def test_each_run_inside_one_step_is_compared_with_itself(process, recipe, source):
    def warnings(rank):
        return len(process(slurm(rank)).warnings(recipe(source)))

    found = [warnings(0), warnings(1)]
    grow(source)
    found += [warnings(1), warnings(0), warnings(0)]
    grow(source)
    assert [*found, warnings(1)] == [0, 0, 0, 0, 0, 1]


def test_a_log_expires_and_is_removed(server, process, recipe, source):
    process(slurm(0)).warnings(recipe(source))
    process(slurm(0, job="7002")).warnings(recipe(source))
    folder, two_days_ago = server.cache_dir / "launches" / "v1", time.time() - 2 * 86_400
    for path in folder.iterdir():
        os.utime(path, (two_days_ago, two_days_ago))
    grow(source)
    assert process(slurm(1)).warnings(recipe(source)) == []
    assert len(list(folder.iterdir())) == 1


def test_a_damaged_log_spoils_nothing(server, process, recipe, source):
    process(slurm(0)).warnings(recipe(source))
    for path in (server.cache_dir / "launches" / "v1").iterdir():
        path.write_bytes(path.read_bytes() + b"\n\xff\0\n1e99 0 ab 12")
    grow(source)
    assert len(process(slurm(1)).warnings(recipe(source))) == 1


@pytest.mark.parametrize(
    "text", ["2 of a later format", f"1 {'a' * 64} 0 ab 1.2.3", "1 ../x 0 a 1"]
)
def test_a_launch_that_cannot_be_read_still_gets_its_table(client, recipe, source, text):
    table = client.prepare(recipe(source))
    request = dataset_pb2.PrepareRequest(pipeline_version=0, launch=text)
    with StagingArea(in_place=False) as stage:
        staged = stage.add(table.feed.rebuild.anchored)
    encode_recipe(staged, request.recipe)
    prepared = client.connection.stream("Prepare", request, list)[-1].prepared
    assert (prepared.dataset.id, prepared.notes) == (table.id, [])


def check_two_tasks(source, words, address, way):
    first = run_rank(slurm(0), source, words, address)
    grow(source)
    second = run_rank(slurm(1), source, words, address, way)
    (warning,) = second["warnings"]
    assert first["warnings"] == []
    assert f"rank 1 has {second['id']}, and rank 0 has {first['id']}" in warning


@pytest.mark.slow
@pytest.mark.parametrize("way", ["async", "loader"])
def test_the_tasks_of_a_step_on_one_server(server, source, words, way):
    check_two_tasks(source, words, server.address, way)


@pytest.mark.slow
def test_embedded_servers_that_share_a_cache(server, client, recipe, source, words, monkeypatch):
    # Both tables are built here, which spares each embedded server the start of a worker.
    monkeypatch.setenv("CALIBFEED_CACHE_DIR", str(server.cache_dir))
    before = source.read_bytes()
    for _ in range(2):
        client.prepare(recipe(source, seq_len=3, shuffle=True))
        grow(source)
    source.write_bytes(before)
    check_two_tasks(source, words, "", "blocking")


@pytest.mark.slow
def test_a_rerun_of_torchrun_is_compared_with_itself_alone(server, source, words, tmp_path):
    (port,) = free_ports(1)

    def launched(way):
        (results := tmp_path / way).mkdir()
        run(
            *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-id=a"),
            *("--master-addr=127.0.0.1", f"--master-port={port}", launches.__file__),
            *(source, words, server.address, way, results),
        )
        return [json.loads((results / rank).read_text()) for rank in "01"]

    # As after a crash: only rank 0 has had a table, and in the next run rank 1 is first.
    earlier, _ = launched("rank 0 alone")
    grow(source)
    late, early = launched("growing")
    assert len({earlier["id"], late["id"], early["id"]}) == 3
    assert early["warnings"] == []
    (warning,) = late["warnings"]
    assert f"rank 0 has {late['id']}, and rank 1 has {early['id']}" in warning
