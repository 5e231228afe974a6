import os

import numpy as np
import pyarrow as pa
import pytest

from calibfeed.errors import LimitExceeded
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.store.table import Table, TableWriter
from harness.stored import row


def write(path, rows, *, loss_mask=False, **settings):
    with TableWriter(path, Settings(**settings), loss_mask=loss_mask) as writer:
        for item in rows:
            writer.append(item)
    return path


def test_rows_come_back_across_record_batches(tmp_path):
    rng = np.random.default_rng(0)
    ids = [rng.integers(0, 2**31, rng.integers(1, 9000)) for _ in range(700)]
    masks = [rng.integers(0, 2, len(item), dtype=np.uint8) for item in ids]
    rows = [row(item, n, loss_mask=masks[n]) for n, item in enumerate(ids)]
    table = Table(write(tmp_path / "t", rows, loss_mask=True))
    assert table.arrow["input_ids"].num_chunks > 2
    for number in range(700):
        assert np.array_equal(table.input_ids[number], ids[number])
        assert np.array_equal(table.loss_mask[number], masks[number])
        assert table.record_indexes[number].tolist() == [number]


def test_the_file_is_plain_arrow_with_tokens_as_large_lists_of_int32(tmp_path):
    table = pa.ipc.open_file(write(tmp_path / "t", [row([1, 2]), row([3])])).read_all()
    assert table.schema.field("input_ids").type == pa.large_list(pa.int32())
    assert table["input_ids"].to_pylist() == [[1, 2], [3]]


def test_opening_copies_no_tokens(tmp_path):
    path = write(tmp_path / "t", [row(range(2048))] * 2000)
    before = pa.total_allocated_bytes()
    table = Table(path)
    assert table.num_rows == 2000
    assert pa.total_allocated_bytes() - before < 64 * 1024


def test_an_open_table_outlives_its_file(tmp_path):
    path = write(tmp_path / "t", [row([7, 8, 9])])
    table = Table(path)
    path.unlink()
    assert table.input_ids[0].tolist() == [7, 8, 9]


def test_a_table_past_the_limit_names_the_flag(tmp_path):
    with pytest.raises(LimitExceeded, match="--max-table-bytes"):
        write(tmp_path / "t", [row(range(2048))] * 10, max_table_bytes=50_000)


def test_a_failing_disk_does_not_hide_the_error_that_ended_the_table(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError("The disk failed")

    def rows():
        yield row(np.zeros(2**20, np.int32), 0)
        raise LookupError("The first error")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(LookupError, match="The first error"):
        write(tmp_path / "t", rows())
