import types

import pytest

import calibfeed
from calibfeed.prepare.progress import Progress
from calibfeed_server.builds import pace
from calibfeed_server.runtime.settings import Settings
from harness.models import SMOL


def packed(tokens, **options):
    options = {"fit": "pack", "seq_len": 4096, "num_samples": tokens // 4096, **options}
    return calibfeed.Recipe("docs.jsonl", tokenizer="unused", **options)


@pytest.fixture
def free_bytes(monkeypatch):
    disk = types.SimpleNamespace(free=10**12)
    monkeypatch.setattr(pace.shutil, "disk_usage", lambda folder: disk)
    return disk


def test_the_defaults_fit_17_billion_tokens_with_masks(free_bytes):
    pace.check_room(packed(17 * 10**9, loss_mask="assistant"), Settings())
    assert Settings().max_build_seconds > 17e9 / 250_000  # At a quarter of a million a second.


@pytest.mark.parametrize("limit", ["max_table_bytes", "cache_size"])
def test_a_table_that_cannot_fit_is_refused_by_its_recipe(free_bytes, limit):
    pace.check_room(packed(2**20), Settings(**{limit: 2**22}))
    tight = Settings(**{limit: 2**22 - 1})
    with pytest.raises(calibfeed.LimitExceeded, match=f"4,194,304 .*--{limit.replace('_', '-')}"):
        pace.check_room(packed(2**20), tight)
    for may_be_smaller in ({"allow_fewer": True}, {"fit": "truncate"}):
        pace.check_room(packed(2**20, **may_be_smaller), tight)


def test_a_table_that_the_disk_cannot_hold_is_refused(free_bytes):
    free_bytes.free = 2**22 - 1
    with pytest.raises(calibfeed.Unavailable, match="disk is full"):
        pace.check_room(packed(2**20), Settings())


def test_a_server_refuses_it_before_it_reads_a_record(server, tmp_path):
    (tmp_path / "docs.jsonl").write_text("not JSON\n")
    options = {"tokenizer": SMOL, "fit": "pack", "seq_len": 4096, "num_samples": 10**7}
    with pytest.raises(calibfeed.LimitExceeded, match="--max-table-bytes"):
        calibfeed.Client(server.address).prepare(
            calibfeed.Recipe(tmp_path / "docs.jsonl", **options)
        )


@pytest.mark.parametrize(
    ("flags", "stage"),
    [
        ({}, "building"),
        ({"max_build_seconds": 99}, "building, and on course to pass --max-build-seconds"),
        ({"max_table_bytes": 10**7}, "building, and on course to pass --max-table-bytes"),
    ],
)
def test_the_forecast_follows_the_last_seconds(monkeypatch, flags, stage):
    """500 of 1,000 rows come at once, as from a checkpoint, and then 5 a second."""
    clock, sent = types.SimpleNamespace(monotonic=lambda: 0.0), []
    monkeypatch.setattr(pace, "time", clock)
    report = pace.Pace(packed(4096_000), Settings(**flags), lambda *_, **news: sent.append(news))
    for second, rows in [(0, 1), *((second, 500 + 5 * second) for second in range(1, 21))]:
        clock.monotonic = lambda second=second: float(second)
        report(rows, rows, rows * 4096)
    assert sent[0]["seconds_left"] is None
    assert sent[-1] == {
        "stage": stage,
        "tokens_kept": 600 * 4096,
        "tokens_per_second": pytest.approx(5 * 4096),
        "seconds_left": pytest.approx(80),
    }


def test_the_bar_shows_the_rate_and_the_time_left(monkeypatch, capsys):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    for name, value in {"TERM": "xterm", "COLUMNS": "160"}.items():
        monkeypatch.setenv(name, value)
    bar = Progress()
    bar.building("building", 10, 40, 25, 2_450_001.0, 3725.2)
    bar.close()
    assert "10 of 40 rows, 25 records read, 2.5M tokens/s, 1:02:05 left" in capsys.readouterr().err
