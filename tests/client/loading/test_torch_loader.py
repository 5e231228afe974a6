"""What quantizers and frameworks do to a loader."""

import asyncio
import copy
import gc
import itertools
import pickle
import random
import subprocess
import sys
import threading
import time
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import calibfeed
from calibfeed.loading.transfer import Transfer
from harness.commands import run
from harness.server import wait_for
from harness.shares import dynamic, numbered_rows, numbers, plain, prepare

IN_FIVES = [list(range(at, min(at + 5, 23))) for at in range(0, 23, 5)]


def reading_threads():
    return [thread for thread in threading.enumerate() if thread.name == "calibfeed-read-ahead"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("prefetch", [None, 0, 1])
def test_one_process_gets_every_row_from_a_real_dataloader(even, prefetch):
    loader = even.loader(batch_size=5, prefetch=prefetch)
    batches = list(loader)
    assert isinstance(loader, DataLoader) and len(loader) == len(loader.dataset) == 5
    assert all(type(b) is dict and list(b) == ["input_ids", "attention_mask"] for b in batches)
    assert {tensor.dtype for batch in batches for tensor in batch.values()} == {torch.int64}
    assert torch.cat([b["input_ids"] for b in batches]).tolist() == numbered_rows([8] * 23)


def test_copies_and_abandoned_passes_leave_each_pass_whole(even):
    loader = even.loader(batch_size=5, device="cpu", dtype=torch.float16)
    peek = iter(loader)
    next(peek)
    for each in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader)), loader, loader):
        assert numbers(each) == IN_FIVES
    assert numbers(peek) == IN_FIVES[1:]


@pytest.mark.parametrize("collate", ["pad", "flatten"])
def test_batches_are_writable_and_share_no_memory(even, collate):
    columns = ("labels", "position_ids", "row_id", "is_repeat")
    loader = even.numpy(batch_size=5, collate=collate, extra_columns=columns)
    arrays = [array for _ in range(2) for batch in loader for array in batch.values()]
    assert all(array.flags.writeable and array.flags.owndata for array in arrays)
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations(arrays, 2))


def test_numpy_and_async_loaders_give_the_same_batches(server, long):
    options = {"batch_size": 70, "order": "shuffled", "extra_columns": ["row_id"]}

    async def collect(loader):
        return [batch async for batch in loader]

    async def read():
        async with calibfeed.AsyncClient(server.address) as client:
            dataset = await client.dataset(long.id)
        loader = dataset.loader(**options)
        async for _ in loader:
            break
        loader.load_state_dict(loader.state_dict())
        whole = [dataset.numpy(**options), dataset.numpy(**dynamic(**options))]
        return await asyncio.gather(*map(collect, (loader, *whole)))

    rest, arrays, claimed = asyncio.run(read())
    expected = plain(long.loader(**options))
    assert plain(long.numpy(**options)) == plain(arrays) == plain(claimed) == expected
    assert plain(rest) == expected[1:]
    assert (type(rest[0]["row_id"]), type(arrays[0]["row_id"])) == (torch.Tensor, np.ndarray)


def test_no_global_random_state_changes(server):
    def states():
        return (
            random.getstate(),
            pickle.dumps(np.random.get_state()),
            torch.get_rng_state().tolist(),
        )

    before = states()
    loader = prepare(server, numbered_rows([4] * 6)).loader(order="shuffled")
    assert len(list(loader)) == 6
    assert states() == before


def test_reading_ahead_goes_on_while_the_caller_pauses_but_is_bounded(long, monkeypatch):
    received, receive = [], Transfer.receive

    def counting(self, message):
        received.append(message.response.rows)
        return receive(self, message)

    monkeypatch.setattr(Transfer, "receive", counting)
    batches = iter(long.loader(prefetch=100))
    next(batches)
    wait_for(lambda: sum(received) > 100)
    batches.close()
    wait_for(lambda: not reading_threads())
    assert sum(received[1:-1]) < 100


def test_by_default_a_thread_takes_over_once_the_caller_takes_its_time(long):
    wait_for(lambda: not reading_threads())
    batches = iter(long.loader(batch_size=8, order="shuffled"))
    got = [next(batches)]
    assert not reading_threads()
    time.sleep(0.05)
    with mock.patch("threading.Thread", wraps=threading.Thread) as made:
        got += batches
    assert [call.kwargs["name"] for call in made.call_args_list] == ["calibfeed-read-ahead"]
    assert plain(got) == plain(long.loader(batch_size=8, order="shuffled", prefetch=0))


def test_tensors_arrive_on_the_device(even):
    assert {t.device.type for batch in even.loader(device="meta") for t in batch.values()} == {
        "meta"
    }


@pytest.mark.cuda
def test_copies_to_cuda_are_queued_behind_the_callers_work(long):
    loader = long.loader(batch_size=8, device="cuda")
    list(loader)  # Fills torch's pools, since a new allocation may wait for the GPU.
    torch.cuda.synchronize()
    torch.cuda._sleep(10**10)
    first = next(iter(loader))
    assert not torch.cuda.current_stream().query()
    assert all(tensor.is_cuda for tensor in first.values())
    assert plain([first, *list(loader)[1:]]) == plain(long.loader(batch_size=8))


@pytest.mark.cuda
def test_reused_memory_does_not_spoil_copies_that_wait_on_the_callers_stream(server):
    rows = numbered_rows([2048] * 1024)
    loader = prepare(server, rows).loader(batch_size=256, device="cuda", prefetch=0)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        list(loader)  # Fills torch's pools.
        stream.synchronize()
        torch.cuda._sleep(10**10)
        batches = [batch["input_ids"] for batch in loader]
        assert not stream.query()
        assert torch.cat(batches).tolist() == rows


def test_ones_own_dataloader_gives_each_batch_once(even):
    assert numbers(DataLoader(even.loader(batch_size=5).dataset, batch_size=None)) == IN_FIVES


@pytest.mark.slow
def test_spawned_workers_give_each_batch_once_and_in_order(even, capfd):
    loader = DataLoader(
        even.loader(**dynamic(batch_size=5)).dataset,
        batch_size=None,
        num_workers=2,
        multiprocessing_context="spawn",
        persistent_workers=True,
    )
    for warned in (False, True):
        assert numbers(loader) == IN_FIVES
        assert ("does not see set_epoch" in capfd.readouterr().err) == warned


@pytest.mark.slow
def test_a_worker_says_that_a_loaded_state_outlives_its_pass(even, capfd):
    loader = even.loader(batch_size=5)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    spawning = {"num_workers": 1, "multiprocessing_context": "spawn"}
    assert numbers(DataLoader(loader.dataset, batch_size=None, **spawning)) == IN_FIVES[1:]
    assert "each pass starts at the loaded state" in capfd.readouterr().err


FORKS = """
import os, sys, calibfeed
from torch.utils.data import DataLoader
loader = calibfeed.Client(sys.argv[1]).dataset(sys.argv[2]).loader(prefetch=1)
begun = iter(loader)
next(begun)
for batches in (loader, begun):
    if not (child := os.fork()):
        try:
            print(len(list(batches)), flush=True)
        except calibfeed.InvalidRequest as error:
            print(error, flush=True)
        os._exit(0)
    os.waitpid(child, 0)
try:
    list(DataLoader(loader.dataset, batch_size=None, num_workers=1, multiprocessing_context="fork"))
except calibfeed.InvalidRequest as error:
    print(str(error).splitlines()[-1])
print(len(list(begun)), len(list(loader)))
"""


@pytest.mark.slow
def test_a_forked_child_is_told_what_to_do_and_the_parent_goes_on(server, long):
    *children, parent = run(sys.executable, "-c", FORKS, server.address, long.id).splitlines()
    assert ["'spawn'" in line for line in children] == [True] * 3
    assert parent == "399 400"


LEFT_OPEN = """
import sys, calibfeed
table = calibfeed.Client(sys.argv[1]).dataset(sys.argv[2])
ways = [{}, {"prefetch": 0}, {"layout": "dynamic", "job": "left-open"}]
begun = [iter(table.numpy(**options)) for options in ways]
print(len([next(batches) for batches in begun]), "torch" in sys.modules)
"""


def test_a_script_without_torch_may_end_with_iterators_open(server, long):
    command = [sys.executable, "-X", "dev", "-c", LEFT_OPEN, server.address, long.id]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "3 False\n", "")


@pytest.mark.slow
def test_2000_abandoned_passes_leave_nothing_on_either_side(server, start_server, long):
    own = start_server(cache_dir=server.cache_dir, log_level="warning", max_streams=64)
    table = calibfeed.Client(own.address).dataset(long.id)
    loaders = [
        table.loader(prefetch=500),
        table.loader(prefetch=0),
        table.loader(),
        table.loader(**dynamic(prefetch=200)),
    ]
    sides = [psutil.Process(), psutil.Process(own.process.pid)]

    def use_after(passes):
        for loader in itertools.islice(itertools.cycle(loaders), passes):
            next(iter(loader))
        wait_for(lambda: not reading_threads())
        assert len(list(loaders[1])) == 400
        gc.collect()
        return np.array([[p.num_threads(), p.num_fds(), p.memory_info().rss] for p in sides])

    before = use_after(500)
    growth = use_after(2000) - before
    # gRPC's own thread pool and the allocator breathe a little. One message kept for each pass
    # would be 500 MiB.
    assert (growth <= [4, 2, 16 * 2**20]).all(), growth
