"""A table and its report do not depend on where, when or in what order its chunks are mapped."""

import dataclasses
import gzip
import json
import pickle

import pyarrow as pa
import pytest

from calibfeed.errors import InvalidRequest
from calibfeed_server.pipeline import plan
from calibfeed_server.pipeline.mapping import Inline, Mapper
from harness.built_here import built, copied
from harness.hub import parquet_bytes
from harness.sources import Bench, arrow_bytes, csv_bytes, jsonl
from harness.tables import word_ids, words

ROWS = [{"text": words(at % 9, at), "note": f"n{at}"} for at in range(300)]
TOKENS = [{"input_ids": word_ids(at % 9, at)} for at in range(300)]


@dataclasses.dataclass
class Elsewhere:
    """Cuts all chunks first, and maps copies of them from the last to the first."""

    bench: Bench
    far: bool = False  # Whether the mapper lacks the server's files.

    def map(self, mapper, chunks):
        chunks = [copied(mapper.self_contained(each) if self.far else each) for each in chunks]
        assert not (self.far and any(map(mapper.needs_local_files, chunks)))
        uploads = self.bench.folder / "uploads"
        own = Bench(self.bench.folder / "worker") if self.far else self.bench
        if self.far:
            uploads.rename(uploads.with_name("gone"))
        tokenizer = mapper.contexts[0].tokenizer
        other = Mapper(copied(mapper.plan), tokenizer, (own.access, own.folder))
        results = [copied(other(chunk)) for chunk in reversed(chunks)]
        if self.far:
            uploads.with_name("gone").rename(uploads)
        yield from reversed(results)


def everywhere(bench, given, **options):
    """The report, after checking that three executors give the same table and report."""
    here = built(bench, given, Inline(), **options)
    assert built(bench, given, Elsewhere(bench), **options) == here
    assert built(bench, given, Elsewhere(bench, far=True), **options) == here
    return here[1]


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "CHUNK_RECORDS", 80)
    return Bench(tmp_path)


FILES = {
    "a.jsonl": jsonl(ROWS),
    "a.jsonl.gz": gzip.compress(jsonl(ROWS)),
    "a.json": json.dumps({"data": ROWS}).encode("utf-16"),
    "a.csv": csv_bytes(ROWS),
    "one.csv": b"text,\n" + b"w1 w2,\n" * 300,
    "a.parquet": parquet_bytes(ROWS, row_group_size=70),
    "ids.parquet": parquet_bytes(TOKENS),
    "a.arrow": arrow_bytes(ROWS),
    "map.arrow": arrow_bytes(
        [row | {"m": pa.scalar([("k", 1)], pa.map_(pa.string(), pa.int8()))} for row in ROWS]
    ),
}


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("name", FILES)
def test_every_format_is_mapped_anywhere(bench, name, shuffle):
    files = {name: FILES[name], f"again/{name}": FILES[name]}
    assert everywhere(bench, files, shuffle=shuffle)["rows_read"] == 600


@pytest.mark.parametrize(("rows", "notes"), [(10, 0), (None, 3)])
def test_the_report_has_no_note_of_what_was_only_read_ahead(bench, rows, notes):
    late = ("title\n\ntext,n\n" + "w1 déjà vu,1\n" * 50 + "w2\n").encode("cp1252")
    files = {"a.csv": csv_bytes(ROWS * 4), "b.csv": late}
    report = everywhere(bench, files, shuffle=False, num_samples=rows)
    assert len(report["sources"][0]["notes"]) == notes


def test_a_code_page_is_guessed_from_the_whole_file_wherever_a_record_is_parsed(bench):
    files = {"a.txt": ("w1 w2\n" * 200 + "w3 déjà vu\n" * 9).encode("cp1252")}
    report = everywhere(bench, files)
    assert "guessed_encoding" in [finding["kind"] for finding in report["findings"]]


def test_a_damaged_file_that_was_only_read_ahead_is_no_error(bench):
    files = {"a.jsonl": jsonl(ROWS * 4), "b.jsonl.gz": gzip.compress(jsonl(ROWS))[:-40]}
    assert everywhere(bench, files, shuffle=False, num_samples=10)["rows"] == 10
    with pytest.raises(InvalidRequest, match=r"b\.jsonl\.gz is damaged"):
        built(bench, files, Elsewhere(bench), shuffle=False)


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_map_downloads_remote_rows_itself(hub, bench, shuffle):
    shard = parquet_bytes(ROWS, row_group_size=200)
    hub.publish("org/data", {f"data/train-{at:05}-of-00005.parquet": shard for at in range(5)})
    assert everywhere(bench, "org/data", shuffle=shuffle)["rows_read"] == 1500

    class Watching(Inline):
        def map(self, mapper, chunks):
            for chunk in chunks:
                assert not mapper.needs_local_files(chunk) and b"w1 w2" not in pickle.dumps(chunk)
                yield mapper(chunk)

    assert built(bench, "org/data", Watching(), shuffle=shuffle)[1]["rows_read"] == 1500


def test_a_chunk_ends_with_its_one_image_and_can_carry_it(bench, tmp_path):
    from harness import media
    from harness.tables import load

    media.qwen_vl(folder := tmp_path / "model")
    records = [{"text": "a"}, {"image": "x.png", "text": "b"}, {"image": "no.png", "text": "c"}] * 2
    files = {"a.jsonl": jsonl(records), "x.png": media.image_bytes(media.picture(0))}
    options = {"tokenizer": load(folder), "shuffle": False, "on_bad_row": "skip"}
    assert everywhere(bench, files, **options)["dropped"] == {"bad_row": 2}

    class Watching(Inline):
        def map(self, mapper, chunks):
            chunks = list(chunks)
            assert [(len(c), c.has_media) for c in chunks] == [(2, True), (3, True), (1, False)]
            yield from map(mapper, chunks)

    built(bench, files, Watching(), **options)
