import itertools
import random

import numpy as np
import pyarrow as pa
import pytest

from calibfeed_server.runtime.settings import Settings
from calibfeed_server.store import table
from calibfeed_server.store.row_blocks import Lists, RowBlock, gathered


@pytest.mark.parametrize("longest", [3, 900])
@pytest.mark.parametrize("seed", range(5))
def test_spans_are_gathered_as_slices_would_be(seed, longest):
    rng, values = random.Random(seed), np.arange(20_000)
    spans = [(rng.randrange(999), rng.randrange(longest))]
    for _ in range(rng.randrange(20)):
        spans.append((rng.choice([sum(spans[-1]), rng.randrange(999)]), rng.randrange(longest)))
    expected = [value for start, size in spans for value in range(start, start + size)]
    assert gathered(values, *np.array(spans).T).tolist() == expected


@pytest.mark.parametrize("step", [1, 7, 200])
def test_blocks_of_any_size_give_the_file_of_single_rows(tmp_path, monkeypatch, step):
    monkeypatch.setattr(table, "_BATCH_BYTES", 400)
    monkeypatch.setattr(table, "_BATCH_ROWS", 30)
    lengths = [1] * 70 + [10] * 10 + [150, 99, 1, 100]
    rows = [table.Row(np.full(n, at, np.int32), 0, [n], [0], [at]) for at, n in enumerate(lengths)]
    names = ("input_ids", "segments", "record_files", "record_indexes")
    lists = {name: Lists.of([getattr(row, name) for row in rows], np.int64) for name in names}
    block = RowBlock(lists, np.zeros(len(rows), np.int32))
    with table.TableWriter(tmp_path / "rows", Settings(), loss_mask=False) as writer:
        for row in rows:
            writer.append(row)
    with table.TableWriter(tmp_path / "blocks", Settings(), loss_mask=False) as writer:
        for start in range(0, len(rows), step):
            writer.extend(block.take(slice(start, start + step)))
    assert (tmp_path / "blocks").read_bytes() == (tmp_path / "rows").read_bytes()
    batches = pa.ipc.open_file(tmp_path / "blocks").read_all().to_batches()
    assert [len(batch) for batch in batches] == [30, 30, 19, 2, 2, 1]
    assert [*itertools.chain(*(b["record_indexes"].values.tolist() for b in batches))] == [
        *range(84)
    ]
