"""Names in a cache folder, and tables that only `rm` removes."""

import asyncio
import json
import subprocess
import sys

import pytest

from calibfeed.errors import InvalidRequest, NotFound
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.store.local.cache import Cache
from harness.named import A, B, C, check_name_calls, check_permanence, publish_as
from harness.stored import flip_byte

run = asyncio.run


@pytest.fixture
def cache(tmp_path):
    return Cache(Settings(cache_dir=tmp_path))


def test_names_are_created_moved_and_removed_only_as_asked(cache, tmp_path):
    run(check_name_calls(cache, Cache(Settings(cache_dir=tmp_path))))


@pytest.mark.parametrize("kind", ["imported", "sealed"])
def test_only_rm_removes_a_table_with_an_origin(cache, tmp_path, kind):
    run(check_permanence(cache, Cache(Settings(cache_dir=tmp_path)), kind))


def test_of_processes_that_race_for_names_one_wins_each(tmp_path):
    program = """
import json, pathlib, sys
from calibfeed_server.store.local.catalog_file import LocalCatalog
from calibfeed_server.store.scratch import Scratch
root, id = pathlib.Path(sys.argv[1]), sys.argv[2]
file = LocalCatalog(root, Scratch(root / "tmp"))
print(flush=True), input()
take = lambda name: file.update(lambda now: now.with_names({name: now.names.get(name, id)}))
print(json.dumps({f"n{n}": take(f"n{n}")[1].names[f"n{n}"] for n in range(40)}))
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    racers = [
        subprocess.Popen([sys.executable, "-c", program, tmp_path, id], **pipes) for id in (A, B)
    ]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        print(file=racer.stdin, flush=True)
    one, other = (json.loads(racer.communicate()[0]) for racer in racers)
    assert one == other == json.loads((tmp_path / "names.json").read_text())["names"]


def test_a_named_table_is_not_evicted_until_it_loses_its_name(cache):
    for id in (A, B):
        run(publish_as(cache, id))
    run(cache.names.create("kept", A))
    assert run(cache.gc(0)).dataset_ids == [B]
    assert run(cache.describe("kept")).id == A
    run(cache.names.remove("kept"))
    assert run(cache.gc(0)).dataset_ids == [A]


def test_a_name_may_stand_for_a_table_outside_the_cache(cache):
    run(cache.names.create("rollouts", C))
    run(cache.gc(0))
    assert run(cache.expand("rollouts")) == C


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format_version": 1, "names": {"kept": "aa', "is damaged"),
        ('{"format_version": 1, "names": {"kept": "../x"}, "tags": {}}', "is damaged"),
        ('{"format_version": 2}', "format version 2"),
    ],
)
def test_unreadable_names_are_not_overwritten_and_cost_no_table(cache, text, message):
    run(publish_as(cache, A))
    (cache.root / "names.json").write_text(text)
    with pytest.raises(InvalidRequest, match=message):
        run(cache.names.create("new", A))
    assert run(cache.gc(0)).dataset_ids == []
    assert (cache.root / "names.json").read_text() == text


def test_a_damaged_permanent_table_is_kept_for_repair_until_rm(cache):
    run(publish_as(cache, A, "sealed"))
    flip_byte(cache.tables.folder(A) / "table.arrow", 500)
    assert run(cache.find(A)) is None
    with pytest.raises(NotFound, match=r"damaged.*sealed from a live table") as error:
        run(cache.describe(A))
    assert "repare" not in str(error.value)
    run(cache.gc(0))
    assert (cache.tables.damaged / A / "table.arrow").exists()
    run(cache.remove(A))
    assert not (cache.tables.damaged / A).exists()
