"""Names and permanent tables in a real store, with replicas' caches in the test's own process."""

import asyncio

import pytest

from calibfeed_server.runtime.settings import Settings
from calibfeed_server.store.replicated.replica import ReplicaCache
from harness.named import A, B, check_name_calls, check_permanence, publish_as

pytestmark = pytest.mark.slow

run = asyncio.run


@pytest.fixture
def caches(s3, store, tmp_path, monkeypatch):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    return [ReplicaCache(Settings(cache_dir=tmp_path / name, store=store[0])) for name in "ab"]


def test_replicas_agree_on_every_change_of_a_name(caches):
    run(check_name_calls(*caches))


def test_only_rm_removes_a_table_with_an_origin_from_the_store(caches):
    run(check_permanence(*caches, "imported"))


def test_the_store_keeps_a_named_table(caches):
    one, other = caches
    for id in (A, B):
        run(publish_as(one, id))
    run(one.names.create("kept", A))
    assert run(other.gc(0)).dataset_ids == [B]
    assert run(other.find("kept")).id == A


def test_a_permanent_table_gets_back_the_pin_that_an_earlier_version_took(caches, store):
    run(publish_as(caches[0], A, "sealed"))
    store[1].delete(f"tables/{A}/pinned")
    assert run(caches[1].gc(0)).dataset_ids == []
    assert store[1].head(f"tables/{A}/pinned")["size"] == 0


def test_a_replica_drops_its_copy_of_rows_that_rm_and_an_import_replaced(caches):
    one, other = caches
    run(publish_as(other, A, "imported"))
    run(one.remove(A))
    new = run(publish_as(one, A, "imported", ids=[4]))
    run(other.tidy())
    assert run(other.find(A)).manifest["files"] == new.manifest["files"]


def test_a_permanent_table_that_is_damaged_in_the_store_waits_for_repair(caches, store):
    one, other = caches
    digest = run(publish_as(one, A, "imported")).manifest["files"]["table.arrow"]["digest"]
    store[1].put(f"tables/{A}/{digest}", b"damage")
    assert run(other.find(A)) is None
    assert run(other.describe(A)).permanent
    run(publish_as(other, A, "imported"))
    assert len(store[1].get(f"tables/{A}/{digest}").bytes()) > len(b"damage")
