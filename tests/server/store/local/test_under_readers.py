"""What happens to a running server's cache while ranks read from it."""

import asyncio
import os
import shutil

import psutil
import pytest

import calibfeed
from harness.jobs import all_of, rows_of, token_file
from harness.server import Server, wait_for


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("own")).start()
    yield server
    server.stop()


def flip_a_bit(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size - 100_000)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))


def wait_until_stalled(server):
    """A file that is cut in the very moment of a copy from its map ends any process."""
    process = psutil.Process(server.process.pid)
    wait_for(lambda: process.cpu_percent(0.5) == 0)


@pytest.mark.slow
@pytest.mark.parametrize("damage", [flip_a_bit, lambda path: os.truncate(path, 4096)])
def test_a_table_that_is_damaged_in_mid_stream_is_rebuilt(own, tmp_path, damage):
    rows = token_file(tmp_path / "rows.jsonl", 6000, 2048)  # More than gRPC's windows hold.
    dataset = calibfeed.Client(own.address).prepare(all_of(tmp_path / "rows.jsonl"))
    batches, before = iter(dataset.numpy(batch_size=8)), len(own.events("table_damaged"))
    got = next(batches)["input_ids"].tolist()
    wait_until_stalled(own)
    damage(own.cache_dir / "tables" / dataset.id / "table.arrow")
    assert got + [row for batch in batches for row in batch["input_ids"].tolist()] == rows
    assert len(own.events("table_damaged")) == before + 1


def test_a_dynamic_pass_keeps_its_table_until_it_ends(own, tmp_path):
    rows = token_file(tmp_path / "rows.jsonl")
    client = calibfeed.Client(own.address)
    id = client.prepare(all_of(tmp_path / "rows.jsonl")).id
    batches = iter(client.dataset(id).numpy(layout="dynamic", job="held", prefetch=0))
    got = [next(batches), next(batches)]
    for _ in range(3):
        assert id not in client.gc(max_bytes=0).dataset_ids
    assert [batch["input_ids"][0].tolist() for batch in (*got, *batches)] == rows
    assert id in client.gc(max_bytes=0).dataset_ids


def test_an_asynchronous_dynamic_pass_keeps_its_connection(start_server, own, tmp_path):
    token_file(tmp_path / "rows.jsonl")
    id = calibfeed.Client(own.address).prepare(all_of(tmp_path / "rows.jsonl")).id
    server = start_server(cache_dir=own.cache_dir, log_level="debug")

    async def read():
        dataset = await calibfeed.AsyncClient(server.address).dataset(id)
        loader = dataset.numpy(layout="dynamic", job="one-line", prefetch=1)
        return [batch async for batch in loader]

    assert len(asyncio.run(read())) == 16
    callers = [event["caller"] for event in server.events("fetch")]
    assert (len(callers), len(set(callers))) == (9, 1)


@pytest.mark.parametrize("part", ["tables", "uploads", "tmp", "."])
def test_the_folder_may_be_cleared(own, tmp_path, part):
    rows = token_file(tmp_path / "rows.jsonl")
    client = calibfeed.Client(own.address)
    for call in (client.datasets, client.gc, lambda: None):
        dataset = client.prepare(all_of(tmp_path / "rows.jsonl"))
        shutil.rmtree(own.cache_dir / part)
        call()
        assert rows_of(dataset) == rows
    assert "Traceback" not in own.log()
