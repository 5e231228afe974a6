import asyncio
import copy
import logging
import pickle
import subprocess
import sys
import threading

import pytest

import calibfeed
from calibfeed import NotFound, Source
from harness.ports import vacant_address
from harness.server import wait_for
from harness.words import as_text, served_rows, word_rows, word_tokenizer, write_words


def test_one_call_gives_this_ranks_batches(server, words, tmp_path, monkeypatch):
    rows = word_rows(700, 8)
    monkeypatch.setenv("CALIBFEED_SERVER", server.address)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    path = write_words(tmp_path / "a.jsonl", rows)
    loader = calibfeed.loader(path, tokenizer=words, num_samples=8, shuffle=False, batch_size=2)
    assert [batch["input_ids"].tolist() for batch in loader] == [rows[4:6], rows[6:]]


def test_the_client_imports_nothing_heavy(server, words):
    script = f"""
import sys, calibfeed
assert "grpc" not in sys.modules
recipe = calibfeed.Recipe(calibfeed.Source(rows=["w4 w5"]), tokenizer={str(words)!r}, num_samples=1)
dataset = calibfeed.Client({server.address!r}).prepare(recipe)
print(next(iter(dataset.numpy()))["input_ids"].tolist())
print(sorted(sys.modules.keys() & {{"torch", "pyarrow", "datasets", "transformers", "rich"}}))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[[4, 5]]\n[]\n"


def test_loaders_outlive_their_client_and_can_be_copied(server, recipe, tmp_path):
    rows = word_rows(730, 3)
    with calibfeed.Client(server.address) as client:
        loader = client.prepare(recipe(write_words(tmp_path / "a.jsonl", rows))).numpy(batch_size=3)
    for one in (loader, copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        assert [batch["input_ids"].tolist() for batch in one] == [rows]


def test_the_report_reads_as_keys_attributes_and_text(client, recipe):
    report = client.prepare(recipe(Source(rows=["w2 w3 w4", "", "w5"]), seq_len=2)).report
    assert (report["tokens"], report.tokens, report.tokens_cut, report.rows_read) == (3, 3, 1, 3)
    assert str(report).startswith("3 records read, 1 dropped (1 empty); 3 tokens kept, 1 cut")
    with pytest.raises(AttributeError, match="Did you mean 'tokens_cut'"):
        _ = report.token_cut


def test_findings_are_logged_once_and_on_one_rank(client, recipe, caplog, monkeypatch):
    def logged(rank, first):
        caplog.clear()
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", "2")
        dataset = client.prepare(recipe(Source(rows=[as_text(range(first, first + 8))] * 64)))
        assert dataset.report.findings
        return [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING], dataset

    lines, dataset = logged(rank=0, first=750)
    assert lines == [f"calibfeed: {f['message']} {f['remedy']}" for f in dataset.report.findings]
    assert logged(rank=0, first=750)[0] == []
    assert logged(rank=1, first=760)[0] == []


def test_findings_are_not_logged_again_for_a_new_copy_of_the_tokenizer(
    client, recipe, caplog, tmp_path
):
    source = Source(rows=[as_text(range(790, 798))] * 64)
    assert client.prepare(recipe(source)).report.findings
    caplog.clear()
    with (word_tokenizer(tmp_path) / "tokenizer.json").open("a") as file:
        file.write("\n")
    assert client.prepare(recipe(source, tokenizer=tmp_path)).cache_hit
    assert caplog.text == ""


def test_an_evicted_table_is_rebuilt_from_wherever_the_caller_now_is(
    client, recipe, tmp_path, monkeypatch
):
    rows = word_rows(770, 3)
    write_words(tmp_path / "a.jsonl", rows)
    monkeypatch.chdir(tmp_path)
    dataset = client.prepare(recipe("a.jsonl"))
    monkeypatch.chdir(tmp_path.parent)
    client.remove(dataset.id)
    assert served_rows(dataset) == rows
    client.remove(dataset.id)
    write_words(tmp_path / "a.jsonl", word_rows(780, 3))
    with pytest.raises(NotFound, match="has changed"):
        served_rows(dataset)


def test_the_async_client_prepares_reads_and_manages(server, recipe, tmp_path):
    rows = word_rows(800, 4)
    wanted = recipe(write_words(tmp_path / "a.jsonl", rows))

    async def use():
        async with calibfeed.AsyncClient(server.address) as client:
            dataset, twin = await asyncio.gather(client.prepare(wanted), client.prepare(wanted))
            assert dataset.id == twin.id == (await client.dataset(dataset.id[:8])).id
            assert dataset.id in [one.id for one in await client.datasets()]
            assert (await client.pin(dataset.id)).pinned
            assert not (await client.pin(dataset.id, pinned=False)).pinned
            assert "gsm8k" in [preset.name for preset in await client.presets()]
            assert (await client.gc()).dataset_ids == ()
            batches = [batch["input_ids"].tolist() async for batch in dataset.numpy(batch_size=2)]
            assert await client.remove(dataset.id) == dataset.id
            with pytest.raises(NotFound):
                await client.dataset(dataset.id)
            return batches

    assert asyncio.run(use()) == [rows[:2], rows[2:]]


def test_cancelling_an_async_call_ends_its_thread():
    async def give_up(address):
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(calibfeed.AsyncClient(address, timeout=500).datasets(), 0.2)

    with vacant_address() as address:
        asyncio.run(give_up(address))
        wait_for(lambda: all(one.name != "calibfeed-call" for one in threading.enumerate()), 60)
