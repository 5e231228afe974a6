"""Puts of only ids, which are stored without a worker once enough rows have been examined."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from calibfeed import Client, InvalidRequest, Recipe, Source
from harness.live import numbered, open_writer
from harness.models import SMOL
from harness.server import wait_for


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
    writer, same_rows = open_writer(client, seq_len=shape[1]), np.full(shape, 500)
    kinds = [finding_kinds(writer.put(same_rows)) for _ in range(3)]
    assert kinds == [["duplicates"]] * examined + [[]] * (3 - examined)


def put_beside(server, writer, first, second):
    """Puts `second` while `first` waits for a stopped worker. Gives a future and a report."""
    [worker] = server.workers()
    scratch = server.cache_dir / "tmp"
    before = set(scratch.iterdir())
    with ThreadPoolExecutor(2) as threads:
        worker.suspend()
        try:
            waiting = threads.submit(writer.put, first)
            wait_for(lambda: set(scratch.iterdir()) - before)
            report = threads.submit(writer.put, second).result(60)
            assert not waiting.done()
        finally:
            worker.resume()
    return waiting, report


@pytest.mark.parametrize("shape", [(256, 8), (64, 2048)])
def test_a_put_does_not_wait_for_a_worker_while_enough_rows_are_being_examined(start_server, shape):
    server = start_server(workers=1)
    writer = open_writer(Client(server.address), seq_len=shape[1])
    same_rows = np.full(shape, 500)
    examined, beside = put_beside(server, writer, same_rows, same_rows)
    assert (beside.first_row, finding_kinds(beside)) == (0, [])
    assert examined.result().first_row == shape[0]
    assert finding_kinds(examined.result()) == finding_kinds(writer.seal().report) == ["duplicates"]


def test_a_later_put_is_examined_if_the_first_is_refused_even_after_a_restart(start_server):
    server = start_server(workers=1)
    writer = open_writer(Client(server.address), seq_len=8)
    same_rows, unknown_ids = np.full((256, 8), 500), np.full((256, 8), 49_152)
    for _ in range(2):
        refused, beside = put_beside(server, writer, unknown_ids, same_rows)
        assert finding_kinds(beside) == []
        with pytest.raises(InvalidRequest, match="token id 49152 is outside"):
            refused.result()
    server.stop()
    server.start()
    assert [finding_kinds(writer.put(same_rows)) for _ in range(2)] == [["duplicates"], []]
