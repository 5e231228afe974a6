"""A folder of many files is remembered as a whole, and every change in it is still noticed."""

import hashlib
import os
import pickle
import shutil

import pytest

import calibfeed
from calibfeed.contract.digests import signature_of
from calibfeed.contract.wire.recipes import MANY_FILES, decode_recipe, encode_recipe
from calibfeed.prepare import digests, listing_memo, staging
from calibfeed.prepare.staging import StagingArea
from harness.words import served_rows, word_rows, word_tokenizer, write_words

# Enough for the server, too, to keep the resolved recipe.
ROWS = word_rows(2, 240)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """One row a file. The files hold few different rows, so that few are uploaded."""
    monkeypatch.setenv("CALIBFEED_CACHE_DIR", str(tmp_path / "cache"))
    for number in range(len(ROWS)):
        write_words(tmp_path / "data" / f"{number // 100}" / f"{number:03}.jsonl", [row(number)])
    return tmp_path / "data"


def row(number):
    return ROWS[number % 7]


@pytest.fixture
def hashed(monkeypatch):
    """The names of the data files that get hashed. A file counts as settled at once."""
    names, real = [], digests.file_digest

    def recording(path):
        names.extend([path.name] if path.suffix == ".jsonl" else [])
        return real(path)

    monkeypatch.setattr(digests, "file_digest", recording)
    monkeypatch.setattr(digests, "SETTLE_SECONDS", -1)
    return names


def staged(source, *, in_place=False):
    with StagingArea(in_place=in_place) as stage:
        return stage.add(calibfeed.Recipe(source, tokenizer="org/model")).sources[0].path.files


def on_disk(folder):
    paths = sorted(folder.rglob("*.jsonl"), key=str)
    return [
        (p.relative_to(folder).as_posix(), hashlib.sha256(p.read_bytes()).hexdigest())
        for p in paths
    ]


def rewrite(folder):
    """Other bytes of the same size, with the same time of modification."""
    path = folder / "0" / "000.jsonl"
    before = path.stat()
    write_words(path, [[4, 3, 2]])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def swap(folder):
    for old, new in (("0", "x"), ("1", "0"), ("x", "1")):
        (folder / old).rename(folder / new)


@pytest.mark.parametrize("source", ["", "*/*.jsonl", "*"])
@pytest.mark.parametrize(
    ("change", "read_again"),
    [
        (lambda folder: None, 0),
        (rewrite, 1),
        (lambda folder: write_words(folder / "1" / "new.jsonl", ROWS[:1]), 1),
        (lambda folder: (folder / "2" / "239.jsonl").unlink(), 0),
        (swap, 200),
    ],
)
def test_only_what_has_changed_is_read_again(folder, hashed, source, change, read_again):
    staged(folder / source)
    hashed.clear()
    change(folder)
    for _ in range(2):
        assert [(file.name, file.digest) for file in staged(folder / source)] == on_disk(folder)
    assert len(hashed) == read_again


def test_hits_give_the_id_of_a_file_by_file_listing_and_follow_changes(
    client, recipe, folder, hashed, monkeypatch
):
    tables = [client.prepare(recipe(folder)) for _ in range(3)]
    assert served_rows(tables[-1]) == [row(number) for number in range(len(ROWS))]
    assert tables[0].manifest == tables[-1].manifest
    with monkeypatch.context() as patch:
        patch.setattr(staging, "MANY_FILES", 10_000)
        assert client.prepare(recipe(folder)).id == tables[0].id
    rewrite(folder)
    assert served_rows(client.prepare(recipe(folder)))[:2] == [[4, 3, 2], row(1)]


def test_each_caller_keeps_its_own_names_and_a_removed_table_is_built_again(
    client, recipe, folder, hashed
):
    copy = shutil.copytree(folder, folder.with_name("copy"))
    for place in (folder, copy, folder, copy):
        table = client.prepare(recipe(place, seq_len=2))
        assert table.manifest["recipe"]["sources"][0]["path"] == str(place)
    client.remove(table.id)
    again = client.prepare(recipe(copy, seq_len=2))
    assert (again.id, again.cache_hit) == (table.id, False)
    assert again.manifest["created"] > table.manifest["created"]


def test_the_other_parts_of_a_kept_recipe_are_still_resolved(start_server, recipe, folder, hashed):
    root = folder.with_name("root")
    tokenizer = word_tokenizer(root / "tokenizer")
    client = calibfeed.Client(start_server(data_root=root).address)
    mix = recipe([folder, "data://a.jsonl"], tokenizer="data://tokenizer")
    for own in (ROWS[50], ROWS[51]):
        write_words(root / "a.jsonl", [own])
        assert own in served_rows(client.prepare(mix))
    vocabulary = tokenizer / "tokenizer.json"
    vocabulary.write_text(vocabulary.read_text().replace('"w2":', '"other":'))
    assert [1, 3, 4] in served_rows(client.prepare(mix))


def test_files_that_were_just_written_are_not_vouched_for(folder, hashed, monkeypatch):
    monkeypatch.setattr(digests, "SETTLE_SECONDS", 3600)
    for _ in range(2):
        assert not any(file.local_signature for file in staged(folder, in_place=True))
    assert len(hashed) == 2 * len(ROWS)


def test_an_embedded_server_gets_todays_places_and_no_other_server_any(folder, hashed):
    link, moved = folder.with_name("link"), folder.with_name("moved")
    link.symlink_to(folder)
    staged(link, in_place=True)
    folder.rename(moved)
    link.unlink()
    link.symlink_to(moved)
    for file in staged(link, in_place=True):
        assert file.local_path == str(moved / file.name)
        assert file.local_signature == signature_of(os.stat(file.local_path))
    assert not any(file.local_path or file.local_signature for file in staged(link))


def test_an_image_that_a_link_now_leads_outside_to_is_no_longer_sent(folder, hashed):
    (folder / ".images").mkdir()
    (folder / ".images" / "a.png").write_bytes(b"an image")
    (folder / "images").symlink_to(folder / ".images")
    assert "images/a.png" in [file.name for file in staged(folder)]
    outside = (folder / ".images").rename(folder.with_name("outside"))
    (folder / ".images").symlink_to(outside)
    assert "images/a.png" not in [file.name for file in staged(folder)]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:4],
        lambda data: bytes(4),
        lambda data: data[:-9] + bytes(9),
    ],
)
def test_a_damaged_note_only_costs_time(folder, hashed, damage):
    staged(folder)
    (note,) = folder.parent.glob("cache/client/listings-1/*")
    note.write_bytes(damage(note.read_bytes()))
    assert [(file.name, file.digest) for file in staged(folder)] == on_disk(folder)


def test_only_the_newest_notes_are_kept(folder, hashed, monkeypatch):
    monkeypatch.setattr(listing_memo, "_MOST_NOTES", 2)
    for source in ("", "0", "1"):
        staged(folder / source)
    assert len(list(folder.parent.glob("cache/client/listings-1/*"))) == 2


def test_many_files_are_checked_like_few_and_reach_a_worker_as_plain_values():
    files = tuple(calibfeed.recipe.File(f"{n}.txt", "0" * 64, 1) for n in range(MANY_FILES))
    given = calibfeed.recipe.Files("many", files)
    message = encode_recipe(calibfeed.Recipe(given, tokenizer="org/model"))
    assert pickle.loads(pickle.dumps(decode_recipe(message))).sources[0].path == given
    message.sources[0].location.files.files[-1].name = "../up.txt"
    with pytest.raises(calibfeed.InvalidRequest, match="must be relative"):
        list(decode_recipe(message).sources[0].path.files)
