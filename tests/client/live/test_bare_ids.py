"""Puts of only ids, which are stored without a worker once enough rows have been examined."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from calibfeed import Client, InvalidRequest, LimitExceeded, Recipe, Source
from harness.live import numbered, open_writer
from harness.models import SMOL
from harness.server import wait_for


def same_rows(*shape):
    return np.full(shape, 500)


def finding_kinds(report):
    return [each["kind"] for each in report["findings"]]


@pytest.mark.parametrize(
    "options", [{}, {"min_len": 3}, {"fit": "full"}, {"fit": "window"}, {"max_token_share": 0.5}]
)
def test_puts_that_skip_the_worker_give_the_table_of_those_that_do_not(client, server, options):
    rng = np.random.default_rng(0)
    lengths = [[6] * 256, [6, 6], [1, 2, 6], [3, 4], [7, 6], [0, 6], [6]]
    puts = [[{"input_ids": rng.integers(0, 49_152, n)} for n in each] for each in lengths]
    bare, as_sources = (open_writer(client, seq_len=6, **options) for _ in range(2))
    for records in puts:
        ours, theirs = bare.put(records), as_sources.put(Source(rows=records))
        for name in theirs.keys() - {"findings", "sources", "key"}:
            assert ours[name] == theirs[name], name
    with pytest.raises(InvalidRequest, match="token id 49152 is outside"):
        bare.put(np.full((1, 6), 49_152))
    with pytest.raises(InvalidRequest, match="token id -1 is outside"):
        bare.put(np.full((1, 6), -1))
    second = sorted((server.cache_dir / "live" / "parts" / bare.id).iterdir())[1]
    assert second.read_bytes().startswith(b"ARROW") == ("max_token_share" in options)
    rows = range(250, client.dataset(bare.name).num_rows)
    assert list(client.dataset(bare.name).rows(rows)) == list(
        client.dataset(as_sources.name).rows(rows)
    )
    table = bare.seal()
    assert table.id == as_sources.seal().id
    held = Recipe(
        Source(rows=puts[1] + numbered(0, 1)), tokenizer=SMOL, num_samples=None, exclude=table
    )
    assert client.prepare(held).report.dropped == {"excluded": 2}


@pytest.mark.parametrize(("shape", "examined"), [((128, 8), 2), ((32, 2048), 2), ((64, 2048), 1)])
def test_puts_of_ids_have_findings_until_the_table_has_many_rows_or_many_tokens(
    client, shape, examined
):
    writer = open_writer(client, seq_len=shape[1])
    kinds = [finding_kinds(writer.put(same_rows(*shape))) for _ in range(3)]
    assert kinds == [["duplicates"]] * examined + [[]] * (3 - examined)


@pytest.fixture
def own_server(start_server):
    return start_server(workers=1, max_table_bytes="1.2MB")


@contextlib.contextmanager
def stopped_worker(server):
    """Gives a function that starts a put, and returns its future once it waits for the worker."""
    [worker], scratch = server.workers(), server.cache_dir / "tmp"

    def start(writer, *arguments, **options):
        before = set(scratch.iterdir())
        waiting = threads.submit(writer.put, *arguments, **options)
        wait_for(lambda: waiting.done() or set(scratch.iterdir()) - before)
        assert not waiting.done()
        return waiting

    with ThreadPoolExecutor(4) as threads:
        worker.suspend()
        try:
            yield start
        finally:
            worker.resume()


def without_waiting(call, *arguments):
    """The result of a call that would never return if it waited for the stopped worker."""
    return ThreadPoolExecutor(1).submit(call, *arguments).result(60)


@pytest.mark.parametrize(("shape", "examined"), [((128, 8), 2), ((64, 2048), 1)])
def test_a_put_does_not_wait_for_a_worker_while_enough_rows_are_being_examined(
    own_server, shape, examined
):
    writer = open_writer(Client(own_server.address), seq_len=shape[1])
    with stopped_worker(own_server) as start:
        waiting = [start(writer, same_rows(*shape)) for _ in range(examined)]
        beside = without_waiting(writer.put, same_rows(*shape))
    assert (beside.first_row, finding_kinds(beside)) == (0, [])
    reports = [*(each.result() for each in waiting), writer.seal().report]
    assert list(map(finding_kinds, reports)) == [["duplicates"]] * (examined + 1)


def test_a_put_that_is_being_examined_spares_no_repeat_of_itself_and_no_other_table(own_server):
    writer, other = (open_writer(Client(own_server.address), seq_len=8) for _ in range(2))
    with stopped_worker(own_server) as start:
        waiting = [start(each, same_rows(256, 8), key="k") for each in (writer, writer)]
        waiting.append(start(other, same_rows(256, 8)))
    assert [finding_kinds(each.result()) for each in waiting] == [["duplicates"]] * 3
    assert finding_kinds(writer.seal().report) == ["duplicates"]


def test_a_put_that_a_worker_will_refuse_spares_no_other(own_server):
    writer = open_writer(Client(own_server.address), seq_len=8)
    with stopped_worker(own_server) as start:
        refused = start(writer, np.full((256, 8), 49_152))
        good = start(writer, same_rows(256, 8))
    with pytest.raises(InvalidRequest, match="token id 49152 is outside"):
        refused.result()
    assert finding_kinds(good.result()) == finding_kinds(writer.seal().report) == ["duplicates"]


@pytest.mark.parametrize("restart", [False, True])
def test_the_next_put_is_examined_if_the_first_is_never_stored(own_server, restart):
    writer = open_writer(client := Client(own_server.address), seq_len=2048)
    with stopped_worker(own_server) as start:
        too_large = start(writer, same_rows(256, 2048))
        assert finding_kinds(without_waiting(writer.put, same_rows(256, 8))) == []
    with pytest.raises(LimitExceeded, match="--max-table-bytes"):
        too_large.result()
    assert "No row was examined" in str(client.dataset(writer.name).report)
    if restart:
        own_server.stop()
        own_server.start()
    assert [finding_kinds(writer.put(same_rows(256, 8)))[:1] for _ in "ab"] == [["duplicates"], []]
    assert "No row was examined" not in str(writer.seal().report)
