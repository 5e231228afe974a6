"""Names, bundles and `table://` through two real replicas."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from calibfeed import Client, LimitExceeded, NotFound, Recipe, Unavailable
from harness.cluster import Relay
from harness.words import served_rows, word_rows, word_tokenizer, write_words

pytestmark = pytest.mark.slow

ROWS = word_rows(10, 4)
ALL = {"num_samples": None, "shuffle": False}


def test_what_one_replica_names_or_imports_the_other_serves(start_replica, s3, tmp_path):
    link = Relay(s3.port).up()
    one = Client(start_replica().address)
    other = Client(start_replica(env=s3.env_through(link.port), max_named_bytes=1).address)
    path, words = write_words(tmp_path / "a.jsonl", ROWS), word_tokenizer(tmp_path / "words")
    recipe = Recipe(path, tokenizer=words, **ALL)

    table = one.prepare(recipe)
    with pytest.raises(LimitExceeded, match="--max-named-bytes"):
        other.name(table.id, "first")
    one.name(table.id, "first")
    with ThreadPoolExecutor(8) as ranks:
        labels = {"name": "job", "tags": {"owner": "ops"}}
        tables = ranks.map(lambda client: client.prepare(recipe, **labels), [one, other] * 4)
        assert {(each.id, *each.names) for each in tables} == {(table.id, "first", "job")}
    assert other.gc(max_bytes=0).dataset_ids == ()

    other.dataset("job").export(tmp_path / "job.calibfeed")
    assert other.remove("job").names == ["first", "job"]
    with pytest.raises(NotFound, match="No table is named"):
        one.dataset("first")
    one.gc()  # It drops its own copy.
    one.import_table(tmp_path / "job.calibfeed")
    cut = other.prepare(Recipe("table://job", seq_len=2, **ALL))
    assert served_rows(one.dataset(cut.id)) == [row[:2] for row in ROWS]
    (copy,) = other.datasets(tags={"owner": "ops"})
    assert (copy.id, copy.origin, copy.permanent) == (table.id, "imported", True)

    link.down()
    assert other.dataset(table.id).names == ["first", "job"]
    assert served_rows(copy) == ROWS
    with pytest.raises(Unavailable):
        other.dataset("job")
