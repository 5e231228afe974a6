import itertools
import os
import shutil
import types

import numpy as np
import pytest

from calibfeed import Recipe, Source, Unavailable
from calibfeed_server.builds.executors import checkpoint, opening
from calibfeed_server.builds.executors.parallel import ParallelExecutor
from calibfeed_server.builds.identity import ResolvedRecipe, ResolvedTokenizer
from calibfeed_server.pipeline import plan
from calibfeed_server.pipeline.build import build_table
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.sources.batches import Batch
from calibfeed_server.sources.notes import Notes
from calibfeed_server.sources.records import from_records
from calibfeed_server.store.local.checkpoints import Checkpoints
from harness.sources import Bench
from harness.tables import word_tokenizer
from harness.traced_builds import numbered_texts

ID = "0" * 32
RESULTS = {number: bytes([number]) * (10 + number) for number in range(4)}


def chunk(number, source=0, size=10):
    records = Batch((), np.arange(size))
    return plan.Chunk(source, number, 10 * number, records, None, Notes(), None)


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


def test_results_are_found_by_their_source_and_records(opened):
    fill(opened())
    assert opened().get(chunk(1, source=1)) is None
    assert opened().get(chunk(1, size=9)) is None
    assert stored(opened()) == RESULTS


@pytest.mark.parametrize("reachable", [20, 25, 29])
def test_an_outage_inside_a_stored_chunk_is_not_taken_for_the_end_of_the_source(
    opened, tmp_path, monkeypatch, reachable
):
    monkeypatch.setattr(plan, "CHUNK_RECORDS", 10)
    source, settings = Source("texts.jsonl"), Settings(cache_dir=tmp_path)
    recipe = Recipe(source, tokenizer="unused", num_samples=None, shuffle=False)
    pace = types.SimpleNamespace(follow=lambda *_: None)

    def until_the_outage(picks):
        yield from itertools.islice(picks, reachable)
        raise Unavailable("The source is out of reach.")

    def rows_built(name, read):
        stream = from_records(numbered_texts(50), "texts.jsonl")
        stream.picks = read(stream.picks)
        (output := tmp_path / name).mkdir()
        given = (recipe, [plan.Input(source, stream)], word_tokenizer(), output, settings)
        executor = ParallelExecutor(settings, opened(), pace, None, None)
        return build_table(*given, lambda *_: None, (), executor).num_rows

    assert rows_built("first", iter) == 50
    with pytest.raises(Unavailable, match="out of reach"):
        rows_built("second", until_the_outage)
    assert rows_built("third", iter) == 50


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


def test_the_key_tells_that_a_file_of_the_data_root_was_other_for_a_while(tmp_path):
    (root := tmp_path / "root").mkdir()
    bench, path = Bench(tmp_path / "cache", data_root=root), root / "a.txt"

    def id_and_key():
        recipe, tokenizer = Recipe("data://a.txt", tokenizer="any"), ResolvedTokenizer("any", False)
        resolved = ResolvedRecipe(recipe, (bench.resolve("data://a.txt"),), tokenizer)
        return resolved.dataset_id(""), opening._checkpoint_key(resolved, bench.access.settings)

    path.write_text("one\n")
    id, key = id_and_key()
    assert id_and_key() == (id, key)
    path.write_text("two\n")
    path.write_text("one\n")
    os.utime(path, (0, 0))  # So that it does not matter how fine the file system's clock is.
    assert [now == then for now, then in zip(id_and_key(), (id, key), strict=True)] == [True, False]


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
