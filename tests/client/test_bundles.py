"""A table as one file: exported from one server, and imported into another."""

import asyncio
import dataclasses
import gzip
import io
import json
import os
import tarfile

import numpy as np
import pyarrow as pa
import pytest
from click.testing import CliRunner

import calibfeed
from calibfeed import InvalidRequest, LimitExceeded, NotFound, Source, Unauthorized, cli
from harness.bundles import members, packed, signed, with_files
from harness.memory import growth_during
from harness.server import Server, wait_for
from harness.stored import flip_byte
from harness.words import as_text, served_rows, word_rows

ROWS = word_rows(900, 5)
MIB = 1024**2


@pytest.fixture(scope="module")
def exported(server, words, tmp_path_factory):
    """A table of the shared server, its recipe, and its bundle."""
    rows = Source(rows=map(as_text, ROWS))
    recipe = calibfeed.Recipe(rows, tokenizer=words, num_samples=None, shuffle=False)
    client = calibfeed.Client(server.address)
    table = client.prepare(recipe, name="travels/v1", tags={"owner": "ops"})
    table.export(path := tmp_path_factory.mktemp("bundle") / "v1.calibfeed")
    yield table, recipe, path
    client.remove(table.id)


@pytest.fixture(scope="module")
def far(tmp_path_factory, private_environment):
    """A server with no network, no tokenizer and a small limit."""
    folder = tmp_path_factory.mktemp("far")
    env = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "no-models")}
    server = Server(folder, env=env, max_table_bytes="200MiB", max_seq_len=100_000).start()
    yield server
    server.stop()


@pytest.fixture
def client(far):
    with calibfeed.Client(far.address) as client:
        yield client
        for table in client.datasets():
            client.remove(table.id)


def run(server, *words, status=0):
    arguments = [*map(str, words), "--server", server.address]
    result = CliRunner().invoke(cli.main, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def arrow_file(table, **options):
    sink = io.BytesIO()
    with pa.ipc.new_file(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table)
    return sink.getvalue()


def with_rows(files, change, **options):
    """A bundle whose Arrow table went through `change`, with digests that fit."""
    table = change(pa.ipc.open_file(files["table.arrow"]).read_all())
    return packed(with_files(files, {"table.arrow": arrow_file(table, **options)}))


def with_column(files, name, values):
    def change(table):
        field = table.schema.field(name)
        return table.set_column(table.schema.names.index(name), field, pa.array(values, field.type))

    return with_rows(files, change)


def with_signed(files, name, /, **changes):
    return packed(files | {name: signed(files[name], **changes)})


def test_an_import_has_the_id_batches_text_and_labels_of_the_export(exported, client, far):
    table, _, path = exported
    result = run(far, "import", path)
    assert (result.stdout, result.stderr) == (f"{table.id}\n", "5 rows, imported, as travels/v1.\n")
    copy = client.dataset("travels/v1")
    assert (copy.id, copy.digest, copy.tags) == (table.id, table.digest, {"owner": "ops"})
    assert (copy.origin, table.origin, copy.recipe) == ("imported", None, table.recipe)
    assert served_rows(copy) == ROWS
    assert next(copy.rows()).text == as_text(ROWS[0])
    assert "It was imported" in run(far, "show", "travels/v1").stdout
    assert far.workers() == []
    assert client.import_table(path).cache_hit


def test_a_prepare_that_hits_an_import_says_so(exported, client, caplog):
    table, recipe, path = exported
    client.import_table(path)
    hit = client.prepare(recipe)
    assert (hit.id, hit.cache_hit, hit.origin) == (table.id, True, "imported")
    assert f"The table {table.id} was imported" in caplog.text


def test_only_rm_removes_an_import_and_no_error_then_advises_a_prepare(exported, client, far):
    copy = client.import_table(exported[2])
    client.remove_name("travels/v1")
    assert "stays until" in run(far, "pin", copy.id, "--undo").stdout
    assert client.gc(max_bytes=0).dataset_ids == ()
    client.remove(copy.id)
    for call in (
        lambda: served_rows(copy),
        lambda: client.dataset(copy.id),
        lambda: next(copy.rows()),
    ):
        with pytest.raises(NotFound, match="was imported") as error:
            call()
        assert "repare" not in str(error.value)


def test_an_import_is_cut_again_with_no_tokenizer_and_can_be_excluded(exported, client):
    _, recipe, path = exported
    copy = client.import_table(path)
    cut = calibfeed.Recipe("table://travels/v1", num_samples=None, shuffle=False, seq_len=2)
    assert served_rows(client.prepare(cut)) == [row[:2] for row in ROWS]
    more = Source(rows=map(as_text, [*ROWS, [5, 6]]))
    rest = client.prepare(dataclasses.replace(recipe, source=more, exclude=[copy]))
    assert served_rows(rest) == [[5, 6]]


def test_a_damaged_import_is_mended_by_another(exported, client, far):
    copy = client.import_table(exported[2])
    flip_byte(far.cache_dir / "tables" / copy.id / "table.arrow", 600)
    with pytest.raises(NotFound, match="import its file again"):
        next(copy.rows())
    client.import_table(exported[2])
    assert served_rows(copy) == ROWS


def test_a_taken_name_refuses_the_import_until_the_caller_chooses(exported, client, far, tmp_path):
    table, _, path = exported
    files, other = members(path), "0" * 32
    renumbered = {name: signed(files[name], id=other) for name in ("bundle.json", "manifest.json")}
    (tmp_path / "other").write_bytes(packed(files | renumbered))
    client.import_table(tmp_path / "other")
    with pytest.raises(InvalidRequest, match=f"belongs to another table, {other}. Nothing was"):
        client.import_table(path)
    assert [each.id for each in client.datasets()] == [other]
    assert json.loads(run(far, "import", path, "--no-names", "--json").stdout)["names"] == []
    assert client.import_table(path, names="theirs").names == ["theirs"]
    run(far, "import", path, "--move")
    assert client.dataset("travels/v1").id == table.id


def test_an_import_never_replaces_other_rows(exported, client, tmp_path):
    copy = client.import_table(exported[2])
    (tmp_path / "x").write_bytes(with_column(members(exported[2]), "input_ids", ROWS[::-1]))
    with pytest.raises(InvalidRequest, match=f"already a table {copy.id} here, and it has other"):
        client.import_table(tmp_path / "x")
    assert served_rows(client.dataset(copy.id)) == ROWS


def listing(files, **sizes):
    listed = json.loads(files["manifest.json"])["files"]
    return listed | {"table.arrow": listed["table.arrow"] | sizes}


BAD = {
    "empty": (lambda f: b"", "is empty"),
    "another file": (lambda f: b'{"text": "w5"}\n', "not an exported table"),
    "gzip": (lambda f: gzip.compress(packed(f)), "gzip: unpack it"),
    "edited names": (
        lambda f: packed(f).replace(b"travels/v1", b"travels/v2"),
        "bundle.json does not match its checksum",
    ),
    "edited manifest": (
        lambda f: packed(f).replace(b'"seed": 42', b'"seed": 43'),
        "manifest.json does not match its checksum",
    ),
    "edited rows": (
        lambda f: packed(f).replace(np.int32(ROWS[0]).tobytes(), bytes(12)),
        "table.arrow does not match its digest",
    ),
    "newer": (lambda f: with_signed(f, "bundle.json", format_version=2), "format version 2"),
    "newer table": (lambda f: with_signed(f, "manifest.json", format_version=2), "version 2"),
    "bad name": (lambda f: with_signed(f, "bundle.json", names=["../x"]), "cannot be the name"),
    "id is a path": (
        lambda f: packed(f | {n: signed(f[n], id="../../x") for n in list(f)[:2]}),
        "is not an id",
    ),
    "file above": (lambda f: packed(with_files(f, {"../escaped.txt": b"x"})), "other files"),
    "absolute file": (lambda f: packed(with_files(f, {"/escaped.txt": b"x"})), "other files"),
    "dots": (lambda f: packed(with_files(f, {"..": b"x"})), "cannot have a file called"),
    "mark": (lambda f: packed(with_files(f, {"pinned": b""})), "cannot have a file called"),
    "link": (
        lambda f: packed(with_files(f, {"z.bin": b""}), type=tarfile.SYMTYPE, linkname="../x"),
        "in the place of the plain file",
    ),
    "unlisted file": (lambda f: packed(f | {"../escaped.txt": b"x"}), "something follows"),
    "missing file": (lambda f: packed(dict(list(f.items())[:-1])), "not where it should be"),
    "other size": (
        lambda f: with_signed(f, "manifest.json", files=listing(f, size=8)),
        "another size",
    ),
    "no recipe": (lambda f: with_signed(f, "manifest.json", recipe=None), "recipe is missing"),
    "no files": (lambda f: with_signed(f, "manifest.json", files=None), "not the manifest"),
    "row count": (lambda f: with_signed(f, "manifest.json", num_rows=6), "number of rows"),
    "not Arrow": (lambda f: packed(with_files(f, {"table.arrow": b"x" * 99})), "not an Arrow"),
    "hashes": (lambda f: packed(with_files(f, {"record_hashes.bin": b"x"})), "whole records"),
    "tokenizer": (lambda f: packed(with_files(f, {"tokenizer.json.zst": b"x"})), "compressed tok"),
    "other columns": (lambda f: with_rows(f, lambda t: t.drop(["segments"])), "not an Arrow"),
    "compressed": (lambda f: with_rows(f, lambda t: t, compression="zstd"), "not an Arrow"),
    "null row": (lambda f: with_column(f, "input_ids", [None, *ROWS[1:]]), "not an Arrow"),
    "segments": (lambda f: with_column(f, "segments", [[4, -1]] * 5), "the segments"),
    "source": (lambda f: with_column(f, "source", [1] * 5), "sources"),
}


def assert_nothing_is_left(client, far):
    wait_for(lambda: os.listdir(far.cache_dir / "tmp") == [])
    assert os.listdir(far.cache_dir / "tables") == []
    assert list(far.cache_dir.parent.rglob("escaped.txt")) == []
    with pytest.raises(NotFound, match="No table is named"):
        client.dataset("travels/v1")


@pytest.mark.parametrize("case", BAD)
def test_a_bad_bundle_gets_a_clear_message_and_leaves_nothing(
    exported, client, far, tmp_path, case
):
    make, message = BAD[case]
    (tmp_path / "bad").write_bytes(make(members(exported[2])))
    with pytest.raises(InvalidRequest, match=f"bad cannot be imported.*{message}"):
        client.import_table(tmp_path / "bad")
    assert_nothing_is_left(client, far)


def test_a_bundle_that_is_cut_off_anywhere_leaves_nothing(exported, client, far, tmp_path):
    whole = exported[2].read_bytes()
    for size in (*range(100, len(whole), len(whole) // 20), 512, len(whole) - 1024, len(whole) - 1):
        (tmp_path / "cut").write_bytes(whole[:size])
        with pytest.raises(InvalidRequest, match=f"cut off after {size:,} bytes"):
            client.import_table(tmp_path / "cut")
    assert_nothing_is_left(client, far)


def test_an_import_obeys_the_limits_and_needs_the_admin_token(
    exported, client, far, start_server, tmp_path
):
    files = members(exported[2])
    (tmp_path / "big").write_bytes(
        with_signed(files, "manifest.json", files=listing(files, size=2**40))
    )
    with pytest.raises(LimitExceeded, match="--max-table-bytes"):
        client.import_table(tmp_path / "big")
    write_large(files, tmp_path / "long", 1, 100_001)
    with pytest.raises(LimitExceeded, match="--max-seq-len"):
        client.import_table(tmp_path / "long")
    assert_nothing_is_left(client, far)
    strict = start_server(admin_token="boss", max_named_bytes=1000)
    with pytest.raises(Unauthorized, match="admin token"):
        calibfeed.Client(strict.address).import_table(exported[2])
    with pytest.raises(LimitExceeded, match="--max-named-bytes"):
        calibfeed.Client(strict.address, auth_token="boss").import_table(exported[2], names=[])


@pytest.mark.parametrize("limit", ["max_upload_bytes", "cache_size"])
def test_an_import_larger_than_an_upload_or_the_cache_is_refused(exported, start_server, limit):
    client = calibfeed.Client(start_server(**{limit: 1000}).address)
    with pytest.raises(LimitExceeded, match=f"The file, .*--{limit.replace('_', '-')}"):
        client.import_table(exported[2])
    assert client.datasets() == []


def test_what_is_no_file_is_named(client, tmp_path):
    with pytest.raises(NotFound, match=r"gone\.calibfeed"):
        client.import_table(tmp_path / "gone.calibfeed")
    with pytest.raises(InvalidRequest, match="is a folder"):
        client.import_table(tmp_path)


def write_large(files, path, rows, length):
    """Writes a bundle of so many rows of this length."""
    schema = pa.ipc.open_file(files["table.arrow"]).schema
    row = {"input_ids": [5] * length, "segments": [length], "source": 0}
    batch = pa.RecordBatch.from_pylist([row | {"record_files": [0], "record_indexes": [0]}], schema)
    files = with_files(files, {"table.arrow": arrow_file(pa.Table.from_batches([batch] * rows))})
    path.write_bytes(with_signed(files, "manifest.json", num_rows=rows))


@pytest.mark.slow
def test_neither_end_holds_a_large_table_in_memory(exported, client, far, tmp_path):
    def there_and_back():
        client.import_table(tmp_path / "large").export(tmp_path / "again.calibfeed")

    write_large(members(exported[2]), tmp_path / "large", 480, 100_000)  # 183 MiB.
    assert (growth_during(there_and_back, far) < 90 * MIB).all()
    assert (
        members(tmp_path / "again.calibfeed")["table.arrow"]
        == members(tmp_path / "large")["table.arrow"]
    )


def test_an_embedded_server_imports_exports_names_and_reuses(exported, tmp_path, monkeypatch):
    monkeypatch.setenv("CALIBFEED_CACHE_DIR", str(tmp_path / "cache"))

    async def there_and_back():
        async with calibfeed.AsyncClient() as client:
            await client.import_table(exported[2])
            table = await client.dataset("travels/v1")
            await table.export(tmp_path / "back", format="calibfeed")
            again = calibfeed.Recipe("table://travels/v1", num_samples=None, shuffle=False)
            await client.prepare(again, name="again")
            table = await client.dataset("again")
            return [batch["input_ids"][0].tolist() async for batch in table.numpy()]

    assert asyncio.run(there_and_back()) == ROWS
    original, back = members(exported[2]), members(tmp_path / "back")
    assert [name for name in original if original[name] != back[name]] == ["manifest.json"]
