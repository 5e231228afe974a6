"""A new server repeats the answer to a request of many files, but only while that still holds."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import calibfeed
from calibfeed_server.store.local import memo
from harness.jobs import python_hook, remembered_answers
from harness.server import wait_for
from harness.words import served_rows, word_rows, word_tokenizer, write_words

# One row a file. They are so few different ones that few are uploaded.
ROWS = word_rows(2, 6) * 40
# A server with this hook fails if it resolves a source of files.
NO_RESOLVING = "from calibfeed_server.sources.sampling import layout; layout.select = None"
# With this one, it makes a file before it resolves a tokenizer, and waits until that is gone.
SLOW_TOKENIZER = """
import pathlib, time
from calibfeed_server.builds import identity

def slowly(*arguments, resolve=identity.resolve_tokenizer, sign=pathlib.Path({sign!r})):
    identity.resolve_tokenizer = resolve
    sign.touch()
    while sign.exists():
        time.sleep(0.01)
    return resolve(*arguments)

identity.resolve_tokenizer = slowly
"""


@pytest.fixture
def folder(tmp_path):
    for number, row in enumerate(ROWS):
        write_words(tmp_path / "données" / f"größe-{number:03}.jsonl", [row])
    (tmp_path / "données" / "README.md").write_text("About these files.")
    word_tokenizer(tmp_path / "root" / "tokenizer")
    return tmp_path / "données"


@pytest.fixture
def new_client(start_server, tmp_path):
    """Gives a client of a new server on the same cache folder."""

    def start(**options):
        server = start_server(cache_dir=tmp_path / "cache", data_root=tmp_path / "root", **options)
        return calibfeed.Client(server.address)

    return start


def recipe(source):
    options = {"num_samples": None, "shuffle": False, "dedupe": False, "seq_len": 8}
    return calibfeed.Recipe(source, tokenizer="data://tokenizer", **options)


def test_a_new_server_gives_the_same_answer_without_resolving(new_client, folder, tmp_path, caplog):
    built = new_client().prepare(recipe(folder))
    client = new_client(env=python_hook(tmp_path / "hook", NO_RESOLVING))
    caplog.clear()
    hit = client.prepare(recipe(folder), name="again")
    assert (hit.id, hit.digest, hit.manifest) == (built.id, built.digest, built.manifest)
    assert hit.cache_hit and hit.names == ["again"] and served_rows(hit) == ROWS
    assert "such as README.md" in caplog.text
    write_words(folder / "one-more.jsonl", ROWS[:1])
    with pytest.raises(calibfeed.CalibfeedError, match="internal TypeError"):
        client.prepare(recipe(folder))


def test_a_caller_with_other_names_than_the_builders_keeps_its_own(new_client, folder):
    copy = shutil.copytree(folder, folder.with_name("copy"))
    for _ in range(2):
        client = new_client()
        for place in (folder, copy):
            manifest = client.prepare(recipe(place)).manifest
            assert manifest["recipe"]["sources"][0]["path"] == str(place)
            assert f"Of the files in {place}, 1 was left out" in manifest["notes"][0]


@pytest.mark.parametrize("damaged", [None, "table.arrow", "manifest.json"])
def test_a_lost_or_damaged_table_is_built_again(new_client, folder, tmp_path, damaged):
    table = tmp_path / "cache" / "tables" / new_client().prepare(recipe(folder)).id
    if damaged:
        data = (table / damaged).read_bytes()
        (table / damaged).write_bytes(data[:-20] + b"-" + data[-19:])
    else:
        shutil.rmtree(table)
    again = new_client().prepare(recipe(folder))
    assert not again.cache_hit and served_rows(again) == ROWS


def test_a_table_that_is_built_anew_meanwhile_comes_with_its_own_manifest(
    new_client, folder, tmp_path
):
    other, sign = new_client(), tmp_path / "resolving"
    first = other.prepare(recipe(folder))
    slow = new_client(env=python_hook(tmp_path / "hook", SLOW_TOKENIZER.format(sign=str(sign))))
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(slow.prepare, recipe(folder))
        try:
            wait_for(sign.exists)
            other.remove(first.id)
            second = other.prepare(recipe(folder))
        finally:
            sign.unlink(missing_ok=True)
    assert waiting.result().manifest == second.manifest != first.manifest


def test_a_removed_table_leaves_no_name_of_a_file_behind(new_client, folder, tmp_path):
    def files_with_names():
        stored = (path for path in (tmp_path / "cache").rglob("*") if path.is_file())
        return [path.name for path in stored if b"README.md" in path.read_bytes()]

    client = new_client()
    table = client.prepare(recipe(folder))
    assert files_with_names() == ["manifest.json"]
    client.remove(table.id, uploads=True)
    assert files_with_names() == []


def test_a_tokenizer_that_has_since_loaded_otherwise_is_not_trusted(new_client, folder, tmp_path):
    fingerprint = new_client().prepare(recipe(folder)).manifest["identity"]["tokenizer"]
    entries = (tmp_path / "cache" / "memo").iterdir()
    (entry,) = (path for path in entries if memo.decode(path.read_bytes()).value == fingerprint)
    entry.write_bytes(memo.encode(memo.Remembered("f" * len(fingerprint), 0.0)))
    with pytest.raises(calibfeed.CalibfeedError, match="loaded differently"):
        new_client().prepare(recipe(folder))


def test_hits_on_a_running_server_write_nothing_to_the_memo(new_client, folder, tmp_path):
    client, written = new_client(), []
    for _ in range(2):
        client.prepare(recipe(folder))
        written += [path.stat().st_mtime_ns for path in remembered_answers(tmp_path / "cache")]
    assert len(written) == 2 and written[0] == written[1]


def test_a_tokenizer_that_has_changed_gives_other_rows(new_client, folder, tmp_path):
    new_client().prepare(recipe(folder))
    vocabulary = tmp_path / "root" / "tokenizer" / "tokenizer.json"
    vocabulary.write_text(vocabulary.read_text().replace('"w2":', '"other":'))
    assert served_rows(new_client().prepare(recipe(folder)))[0] == [1, 3, 4]


def test_a_source_beside_the_folder_is_looked_at_again(new_client, folder, tmp_path):
    for row in word_rows(100, 2):
        write_words(tmp_path / "root" / "a.jsonl", [row])
        assert row in served_rows(new_client().prepare(recipe([folder, "data://a.jsonl"])))


@pytest.mark.parametrize("limit", ["max_seq_len", "max_upload_bytes"])
def test_a_server_with_lower_limits_still_refuses(new_client, folder, limit):
    new_client().prepare(recipe(folder))
    with pytest.raises(calibfeed.LimitExceeded, match=limit.replace("_", "-")):
        new_client(**{limit: 4}).prepare(recipe(folder))
