"""A mistake gets a typed error that says what to do, and leaves nothing in the cache."""

import logging

import pytest

import calibfeed
from calibfeed import InvalidRequest, NotEnoughData, NotFound, Unavailable
from harness.hub import Hub
from harness.jobs import leftovers
from harness.ports import vacant_address
from harness.words import word_rows, write_words


@pytest.fixture
def no_server():
    """What is refused with this as the server was refused without asking anyone."""
    with vacant_address() as address:
        yield {"server": address, "timeout": 0}


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_words(tmp_path / "rows.jsonl", word_rows(600, 4))


@pytest.mark.parametrize(
    "path", ["row.jsonl", "data/train.parquet", "./corpus", "a/b/c", "*.csv", "~/nothing here"]
)
def test_a_missing_file_is_never_looked_up(path, source, words, no_server):
    with pytest.raises(NotFound, match="on this machine"):
        calibfeed.loader(path, tokenizer=words, **no_server)


def test_a_misspelt_file_suggests_its_neighbour(source, words, no_server):
    with pytest.raises(NotFound, match=r"Did you mean 'rows\.jsonl'"):
        calibfeed.loader("row.jsonl", tokenizer=words, **no_server)


@pytest.mark.parametrize(
    ("tokenizer", "kind", "message"),
    [
        ("./model", NotFound, "no tokenizer folder"),
        ("models/qwen/8b", NotFound, "no tokenizer folder"),
        (".", NotFound, "holds no tokenizer"),
        ("rows.jsonl", InvalidRequest, "Name the folder"),
    ],
)
def test_a_tokenizer_path_is_never_looked_up(tokenizer, kind, message, source, no_server):
    with pytest.raises(kind, match=message):
        calibfeed.loader(source, tokenizer=tokenizer, **no_server)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dp_rank": 4, "dp_size": 4}, "dp_rank"),
        ({"group_size": 3}, "group_size"),
        ({"batch_size": 0}, "batch_size"),
        ({"bacth_size": 2}, "Did you mean 'batch_size'"),
        ({"num_calibration_samples": 2}, "Did you mean 'num_samples'"),
        ({"split": "train"}, r"Source\(path, split="),
    ],
)
def test_loader_options_are_checked_before_preparing(options, message, source, words, no_server):
    with pytest.raises(InvalidRequest, match=message):
        calibfeed.loader(source, tokenizer=words, **options, **no_server)


def test_a_misspelt_option_of_a_recipe_or_source_gets_a_suggestion():
    with pytest.raises(InvalidRequest, match="Did you mean 'seq_len'"):
        calibfeed.Recipe("c4", tokenizer="org/model", max_seq_length=8)
    with pytest.raises(InvalidRequest, match="Did you mean 'weight'"):
        calibfeed.Source("c4", wieght=2)


def test_a_server_that_is_not_there_is_waited_for_and_named(source, words, caplog):
    with vacant_address() as address, pytest.raises(Unavailable) as raised:
        calibfeed.loader(source, tokenizer=words, server=address, timeout=1)
    assert address in str(raised.value)
    assert "calibfeed serve" in str(raised.value)
    waiting = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert [record.getMessage().split()[0] for record in waiting] == ["Waiting"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"server": "calib"}, "HOST:PORT"),
        ({"server": "http://calib:50051"}, "scheme"),
        ({"server": "calib:99999"}, "HOST:PORT"),
        ({"server": "a:1,"}, "HOST:PORT"),
        ({"server": 50051}, "string"),
        ({"time_out": 1}, "Did you mean 'timeout'"),
        ({"timeout": -1}, "timeout"),
        ({"timeout": float("nan")}, "timeout"),
        ({"server": "a:1", "auth_token": "se\ncret"}, "printable"),
    ],
)
def test_a_wrong_way_to_connect_is_refused_at_once(options, message):
    with pytest.raises(InvalidRequest, match=message):
        calibfeed.Client(**options)


def test_too_few_rows_leave_no_table(client, recipe, source):
    before = {dataset.id for dataset in client.datasets()}
    with pytest.raises(NotEnoughData, match="allow_fewer"):
        client.prepare(recipe(source, num_samples=5))
    assert {dataset.id for dataset in client.datasets()} == before


@pytest.mark.slow
@pytest.mark.parametrize("embedded", [True, False])
def test_no_mistake_leaves_a_file_in_the_cache(
    source, words, tmp_path, monkeypatch, start_server, embedded
):
    cache = tmp_path / "cache"
    monkeypatch.setenv("CALIBFEED_CACHE_DIR", str(cache))
    with Hub() as hub:
        for name, value in hub.environment(tmp_path / "hf").items():
            monkeypatch.setenv(name, value)
        server = None if embedded else start_server(cache_dir=cache).address
        mistakes = [
            (NotFound, "gone.jsonl", "gone.jsonl", {}),
            (NotFound, "nobody/nothing", source, {"tokenizer": "nobody/nothing"}),
            (InvalidRequest, "dp_rank", source, {"dp_rank": 2, "dp_size": 2}),
            (NotEnoughData, "allow_fewer", source, {"num_samples": 5}),
        ]
        for kind, message, path, options in mistakes:
            with pytest.raises(kind, match=message):
                options = {"tokenizer": words, "num_samples": 4, **options}
                calibfeed.loader(path, server=server, **options)
    assert leftovers(cache) == []
