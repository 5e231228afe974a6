"""Replicas compare the tables of a launch's ranks through Valkey."""

import pytest
import valkey

from harness.launches import grow, run_rank, slurm
from harness.words import word_rows, word_tokenizer, write_words


@pytest.mark.slow
def test_ranks_on_two_replicas_are_compared_and_need_no_ledger(
    start_replica, valkey_server, tmp_path
):
    source, words = (
        write_words(tmp_path / "a.jsonl", word_rows(2, 4)),
        word_tokenizer(tmp_path / "w"),
    )
    with valkey.Valkey.from_url(valkey_server.url) as client:
        client.config_set("requirepass", "a-password")
    builder, other = (start_replica(ledger_password="a-password") for _ in range(2))
    first = run_rank(slurm(0), source, words, builder.address)
    grow(source)
    run_rank({}, source, words, builder.address)  # The other replica then needs no worker.
    second = run_rank(slurm(1), source, words, other.address)
    (warning,) = second["warnings"]
    assert f"rank 1 has {second['id']}, and rank 0 has {first['id']}" in warning
    with valkey.Valkey.from_url(valkey_server.url, password="a-password") as client:
        (key,) = client.keys("calibfeed:launch:v1:*")
        assert 86_000 < client.ttl(key) <= 86_400
    valkey_server.kill()
    assert run_rank(slurm(1), source, words, other.address) == second | {"warnings": []}
