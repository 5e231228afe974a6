"""The release's tables as bundles, and its server beside names and imported tables."""

import pytest

from calibfeed import CalibfeedError, Client, InvalidRequest, Recipe
from harness.release_user import content


def test_its_tables_travel_and_its_gc_leaves_them_alone(
    release, written, upgraded, start_server, tmp_path
):
    here, far = Client(upgraded.address), start_server(env={"HF_HUB_OFFLINE": "1"})
    there = Client(far.address)
    for name, table in written.tables.items():
        here.name(table["id"], f"old/{name}").export(tmp_path / f"{name}.calibfeed")
        assert there.import_table(tmp_path / f"{name}.calibfeed").id == table["id"]
    with pytest.raises(InvalidRequest, match="its rows hold images or audio"):
        there.prepare(Recipe("table://old/images"))
    again = there.prepare(Recipe("table://old/text", num_samples=None, shuffle=False))
    assert content(again)["batches"] == written.tables["text"]["content"]["batches"]

    old = release.server(tmp_path / "old", cache_dir=far.cache_dir)
    try:
        with pytest.raises(CalibfeedError):
            Client(old.address).pin(written.tables["text"]["id"], pinned=False)
        assert Client(old.address).gc(max_bytes=0).dataset_ids == (again.id,)
        for table in written.tables.values():
            assert content(Client(old.address).dataset(table["id"])) == table["content"]
        assert not old.events("table_damaged")
    finally:
        old.stop()
    for name, table in written.tables.items():
        assert content(there.dataset(f"old/{name}")) == table["content"]
