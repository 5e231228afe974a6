import itertools
import random

import pytest

from calibfeed.recipe import FITS
from calibfeed_server.pipeline import plan
from harness.tables import build_mix, word_tokenizer, words


@pytest.mark.parametrize("fit", FITS)
def test_every_record_of_the_pool_is_kept_or_counted_once(fit):
    rng = random.Random(0)
    texts = [words(rng.choice([0, 2, 7, 9, 30]), rng.randrange(150)) for _ in range(120)]
    parts = [(texts[:60], {}), (texts[60:], {})]
    table = build_mix(
        parts, word_tokenizer(), like=[words(9, 40)], num_samples=20, seq_len=8, fit=fit
    )
    kept = {(s, i) for s, row in zip(table.sources, table.records, strict=True) for i in row}
    assert (len(table.rows), table.report["rows_kept"]) == (20, len(kept))
    assert table.report["rows_read"] == 120
    assert table.report["tokens"] == len(list(itertools.chain(*table.rows)))


def test_progress_counts_the_records_while_the_pool_fills(monkeypatch):
    monkeypatch.setattr(plan, "CHUNK_RECORDS", 8)
    told = []
    build_mix(
        [([words(5, start) for start in range(100)], {})],
        word_tokenizer(),
        like=[words(9)],
        num_samples=2,
        seq_len=4,
        fit="pack",
        progress=lambda *counts: told.append(counts),
    )
    # The first chunk is 8 records of 6 tokens, which give 12 of the pool's 32 rows of 4.
    assert told[:3] == [(0, 8, 0), (1, 16, 0), (2, 22, 0)]
