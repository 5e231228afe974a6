"""Calls that meet a seal which is under way, or which their server has not heard of."""

import contextlib
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from calibfeed import Client, InvalidRequest, LimitExceeded, NotFound, Recipe, Source
from harness.jobs import python_hook
from harness.live import all_numbers, new_name, numbered, numbers, open_writer
from harness.server import wait_for
from harness.words import word_tokenizer

PAUSING = """
import asyncio, pathlib, sys
if "calibfeed_server" in sys.orig_argv:
    from calibfeed_server.store.live.tables import LiveTables
    from calibfeed_server.store.local.cache import Cache
    from calibfeed_server.store.names import Names
    def pause_after(owner, name):
        real, mark = getattr(owner, name), pathlib.Path({folder!r}) / name
        async def paused(*arguments):
            result = await real(*arguments)
            while mark.exists():
                mark.with_suffix(".reached").touch()
                await asyncio.sleep(0.02)
            return result
        setattr(owner, name, paused)
    pause_after(LiveTables, "folder")
    pause_after(Cache, "publish")
    pause_after(Names, "move_all")
"""


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    return word_tokenizer(tmp_path_factory.mktemp("words"))


@pytest.fixture
def client(server):
    return Client(server.address)


@pytest.fixture
def seal_paused(server, start_server, tmp_path):
    """Has a second server begin a seal, and wait after a step until the block ends."""
    hook = python_hook(tmp_path / "hook", PAUSING.format(folder=str(tmp_path)))
    other = Client(start_server(cache_dir=server.cache_dir, env=hook).address)

    @contextlib.contextmanager
    def paused(name, step):
        (mark := tmp_path / step).touch()
        with ThreadPoolExecutor() as pool:
            try:
                sealing = pool.submit(other.writer(name).seal)
                wait_for(mark.with_suffix(".reached").exists)
                yield pool, sealing
            finally:
                mark.unlink()

    return paused


def test_rm_during_a_seal_leaves_no_table(client, words, seal_paused):
    writer = open_writer(client, tokenizer=words)
    writer.put(numbered(300, 303))
    before = {table.id for table in client.datasets()}
    with seal_paused(writer.name, "publish") as (pool, _):
        removing = pool.submit(client.remove, writer.name)
        wait([removing], timeout=0.5)
    assert removing.result().names == [writer.name]
    assert {table.id for table in client.datasets()} <= before - {writer.id}


def test_two_seals_that_share_no_lease_give_one_table(server, client, words, seal_paused):
    writer = open_writer(client, tokenizer=words)
    writer.put(numbered(310, 313))
    with seal_paused(writer.name, "folder") as (_, sealing):
        (server.cache_dir / "locks" / f"seal-{writer.id}.lease").unlink()
        table = writer.seal()
    assert sealing.result().id == table.id


def test_a_dynamic_rank_joins_its_job_before_the_seal_has_tidied_up(client, words, seal_paused):
    writer = open_writer(client, tokenizer=words)
    writer.put(numbered(320, 323))
    plan = {"layout": "dynamic", "job": writer.name, "dp_size": 2, "prefetch": 0}
    assert numbers(next(iter(client.dataset(writer.name).numpy(dp_rank=0, **plan)))) == [320]
    with seal_paused(writer.name, "move_all"):
        assert (late := client.dataset(writer.name)).origin == "sealed"
        assert all_numbers(late.numpy(dp_rank=1, **plan)) == [[321], [322]]


def test_a_job_that_has_read_past_the_seal_keeps_no_new_one_out(start_server, words):
    client = Client(start_server(max_jobs=1).address)
    writer = open_writer(client, tokenizer=words)
    writer.put(numbered(0, 3))
    live = client.dataset(writer.name)
    first, second = (live.numpy(layout="dynamic", job=job, batch_size=3) for job in "ab")
    batches = iter(first)
    assert numbers(next(batches)) == [0, 1, 2]
    with pytest.raises(LimitExceeded, match="--max-jobs"):
        next(iter(second))
    writer.seal()
    assert list(batches) == []
    assert all_numbers(second) == all_numbers(first) == [[0, 1, 2]]


def test_a_server_that_missed_the_seal_reports_no_damage(server, client, start_server, words):
    writer, removed = open_writer(client, tokenizer=words), open_writer(client, tokenizer=words)
    other = Client(start_server(cache_dir=server.cache_dir).address)
    late, later, gone = (other.writer(each.name) for each in (writer, writer, removed))
    writer.put(numbered(330, 331), key="a")
    writer.seal()
    client.remove(removed.name)
    assert late.put(numbered(330, 331), key="a").repeated
    with pytest.raises(InvalidRequest, match="is sealed, so this put was refused"):
        later.put(numbered(331, 332))
    with pytest.raises(NotFound, match="has been removed"):
        gone.put(numbered(331, 332))


def test_labels_for_the_live_id_go_to_the_sealed_table(client, words):
    writer, second = open_writer(client, tokenizer=words), new_name()
    writer.put(numbered(340, 341))
    live, sealed = client.dataset(writer.name), writer.seal()
    client.name(live, writer.name)
    client.name(live, second)
    client.tag(writer.id, {"stage": "done"})
    table = client.dataset(sealed.id)
    assert (table.names, table.tags) == (sorted([writer.name, second]), {"stage": "done"})


def test_rm_again_takes_the_parts_that_a_killed_one_left(server, client, words):
    writer = open_writer(client, tokenizer=words)
    writer.put(numbered(350, 351))
    (server.cache_dir / "live" / "open" / writer.id).unlink()  # The first step of `rm`.
    assert client.remove(writer.name).names == [writer.name]
    assert not list((server.cache_dir / "live").rglob(f"{writer.id}*"))


def test_no_table_is_opened_that_could_take_no_put(client, words):
    excluded = client.prepare(
        Recipe(Source(rows=numbered(360, 361)), tokenizer=words, num_samples=1)
    )
    client.remove(excluded)
    with pytest.raises(NotFound, match="exclude= needs a table that is not there"):
        open_writer(client, name := new_name(), tokenizer=words, exclude=[excluded.id])
    with pytest.raises(NotFound, match="No table is named"):
        client.dataset(name)


def test_empty_tables_count_with_their_tokenizers(start_server, words):
    size = sum(path.stat().st_size for path in words.iterdir())
    client = Client(start_server(max_named_bytes=2 * size).address)
    writer = open_writer(client, tokenizer=words)
    with pytest.raises(LimitExceeded, match="--max-named-bytes"):
        open_writer(client, tokenizer=words)
    assert open_writer(client, writer.name, tokenizer=words).id == writer.id
    assert [table.id for table in client.datasets()] == [writer.id]
