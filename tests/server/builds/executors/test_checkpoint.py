import shutil
import types

import pytest

from calibfeed_server.builds.executors import checkpoint
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.store.local.checkpoints import Checkpoints

ID = "0" * 32
RESULTS = {number: bytes([number]) * (10 + number) for number in range(4)}


def chunk(number, source=0):
    return types.SimpleNamespace(source=source, number=number)


@pytest.fixture
def folder(tmp_path):
    return Checkpoints(tmp_path).folder(ID)


@pytest.fixture
def opened(tmp_path, folder):
    made = []

    def open_checkpoint(key="key", **flags):
        settings = Settings(cache_dir=tmp_path, **{"checkpoint_seconds": 0, **flags})
        made.append(checkpoint.Checkpoint(folder, lambda: key, settings))
        return made[-1]

    yield open_checkpoint
    for each in made:
        each.close()


def fill(kept):
    for number, data in RESULTS.items():
        kept.put(chunk(number), data)
    kept.close()


def stored(kept):
    found = {number: kept.get(chunk(number)) for number in RESULTS}
    kept.close()
    return {number: data for number, data in found.items() if data is not None}


def test_results_are_found_by_source_and_number(opened):
    fill(opened())
    assert opened().get(chunk(1, source=1)) is None
    assert stored(opened()) == RESULTS


def test_no_cut_and_no_flipped_byte_gives_a_wrong_result(opened, folder):
    fill(opened())
    (path,) = folder.iterdir()
    whole = path.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            assert stored(opened()).items() < RESULTS.items()


def test_a_later_attempt_adds_what_was_cut_off(opened, folder):
    fill(opened())
    (path,) = folder.iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    fill(opened(checkpoint_seconds=1000))
    assert stored(opened()) == RESULTS


def test_results_of_another_key_or_format_are_removed(opened, folder, monkeypatch):
    fill(opened())
    assert (stored(opened("other")), list(folder.iterdir())) == ({}, [])
    fill(opened())
    monkeypatch.setattr(checkpoint, "FORMAT_VERSION", 2)
    assert (stored(opened()), list(folder.iterdir())) == ({}, [])


def test_results_that_another_user_wrote_are_not_read(opened, monkeypatch):
    fill(opened())
    monkeypatch.setattr(checkpoint.os, "geteuid", lambda: 54321)
    assert stored(opened()) == {}


def test_it_gives_its_room_to_the_table(opened, folder, tmp_path, monkeypatch):
    fill(opened(cache_size=30))
    assert not folder.exists()
    kept = opened()
    kept.put(chunk(0), RESULTS[0])
    monkeypatch.setattr(checkpoint, "_RESERVE_BYTES", 2 * shutil.disk_usage(tmp_path).total)
    fill(kept)
    assert not folder.exists()


def test_it_is_not_evicted_while_its_build_runs(opened, tmp_path):
    kept = opened()
    kept.put(chunk(0), RESULTS[0])
    assert not Checkpoints(tmp_path).remove_unused(ID)
    kept.close()
    assert Checkpoints(tmp_path).remove_unused(ID)
