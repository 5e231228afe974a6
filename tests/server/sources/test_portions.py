"""Remote files that another process reads. The tests on a real cluster are in tests/ray."""

import gzip
import io
import json
import pickle
import random
import weakref

import pyarrow as pa
import pytest

from calibfeed import Source
from calibfeed.errors import InvalidRequest, Unavailable
from calibfeed_server.builds.executors.work import answer, request
from calibfeed_server.pipeline import plan
from calibfeed_server.pipeline.mapping import Inline, Mapper
from calibfeed_server.sources import portions
from calibfeed_server.sources.formats import parquet
from calibfeed_server.sources.formats.compression import HEAD_BYTES
from harness import media
from harness.built_here import built, copied
from harness.hub import parquet_bytes
from harness.sources import Bench, arrow_bytes, csv_bytes, jsonl
from harness.tables import load, words

NOISE = random.Random(0)  # So that a file is larger than its head, even when it is compressed.
ROWS = [{"text": words(1 + at % 9, at), "note": NOISE.randbytes(300).hex()} for at in range(300)]
FILES = {
    "jsonl": jsonl(ROWS),
    "jsonl.gz": gzip.compress(jsonl(ROWS)),
    "json": json.dumps({"data": ROWS}).encode("utf-16"),
    "csv": csv_bytes(ROWS),
    "arrow": arrow_bytes(ROWS),
    "parquet": parquet_bytes(ROWS, row_group_size=200),
}


class Cluster:
    """Reads portions with a mapper of its own, from the chunk `after` on, and maps with another."""

    def __init__(self, bench, after=0, lost=None, maps=True):
        """The portion with the number `lost` fails. Without `maps`, the plan's process must."""
        self.own, self.after, self.lost, self.maps = Bench(bench.folder / "node"), after, lost, maps
        self.kept, self.most_kept, self.held, self.shapes, self.sent = {}, 0, 0, [], b""

    def map(self, mapper, chunks):
        tokenizer, place = mapper.contexts[0].tokenizer, (self.own.access, self.own.folder)
        self.reader, other = (Mapper(copied(mapper.plan), tokenizer, place) for _ in range(2))
        while True:
            if len(self.shapes) == self.after:
                mapper.plan.sources[0].files.portions.elsewhere = self.outline
            if (chunk := next(chunks, None)) is None:
                return
            self.shapes.append((len(chunk), chunk.has_media))
            self.total = chunk.total
            held = portions.held_runs(chunk.records)
            self.held += sum(len(run.places) for run in held)
            self.sent += (sent := request(mapper, mapper.self_contained(chunk)))
            if self.maps:
                records = [self.kept[run.portion] for run in held]
                yield pickle.loads(answer(other, sent, records))[0]
            else:
                yield mapper(chunk)

    def outline(self, name, owner):
        if name.number == self.lost:
            return None
        outline, self.kept[name] = copied(self.reader.portion(0, name))
        self.most_kept = max(self.most_kept, len(self.kept))
        weakref.finalize(owner, self.kept.pop, name)
        return outline


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(plan, "CHUNK_RECORDS", 80)
    monkeypatch.setattr(portions, "PORTION_BYTES", 20_000)
    monkeypatch.setattr(parquet, "_LARGEST_NAMED_GROUP", 0)


def publish(hub, ending, data):
    """Five shards, since fewer are downloaded whole for a shuffle."""
    assert len(data) > HEAD_BYTES
    hub.publish("org/data", {f"data/train-{at}.{ending}": data for at in range(5)})
    return "org/data"


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("ending", FILES)
def test_table_report_and_chunks_are_the_same_whoever_reads(hub, bench, ending, shuffle):
    source, never = publish(hub, ending, FILES[ending]), Cluster(bench, after=None)
    expected = built(bench, source, never, shuffle=shuffle)
    assert expected[1]["rows_read"] == 1500 and not never.held

    cluster = Cluster(bench)
    assert built(bench, source, cluster, shuffle=shuffle) == expected
    assert (cluster.held, cluster.shapes) == (1500, never.shapes)
    assert 1200 < cluster.total < 1800
    assert ROWS[7]["note"].encode() in never.sent
    assert ROWS[7]["note"].encode() not in cluster.sent


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("how", [{"after": 1}, {"lost": 2}])
def test_reading_changes_hands_in_the_middle_of_a_file(hub, bench, how, shuffle):
    source, cluster = publish(hub, "jsonl.gz", FILES["jsonl.gz"]), Cluster(bench, **how)
    expected = built(bench, source, Inline(), shuffle=shuffle)
    assert built(bench, source, cluster, shuffle=shuffle) == expected
    assert 0 < cluster.held < 1500


def test_records_that_are_selected_twice_are_kept_for_each_time(hub, bench):
    source = Source(publish(hub, "jsonl", FILES["jsonl"]), split="train+train")
    assert built(bench, source, cluster := Cluster(bench)) == built(bench, source, Inline())
    assert cluster.held == 3000


def test_an_outage_while_a_lost_portion_is_read_again_does_not_end_its_file(
    hub, bench, monkeypatch
):
    def cut_off(*arguments):
        yield portions.Outline(error=Unavailable("The Hub is down.")), None

    class Rebuilding(Cluster):
        def outline(self, name, owner):
            if name.number == 3:
                with monkeypatch.context() as patch:
                    patch.setattr(portions, "_cut", cut_off)
                    assert self.reader.portion(0, name._replace(number=0))[0].error
            return super().outline(name, owner)

    source = publish(hub, "jsonl", FILES["jsonl"])
    assert built(bench, source, Rebuilding(bench), shuffle=False)[1]["rows_read"] == 1500


def test_a_footer_is_not_downloaded_again_for_each_row_group(hub, bench):
    data = parquet_bytes(ROWS, row_group_size=10)
    built(bench, publish(hub, "parquet", data), cluster := Cluster(bench))
    assert cluster.held == 1500 and hub.bytes_sent("/train-4.parquet") < 2.5 * len(data)


def test_of_more_notes_than_a_report_shows_it_shows_the_same(hub, bench):
    def shard(number):
        lines = [f"{row['text']},{row['note']}" for row in ROWS[:130]]
        lines[30 + number :: 40] = ["w1"] * len(lines[30 + number :: 40])
        return "\n".join(["text,note", *lines]).encode()

    hub.publish("org/data", {f"data/train-{at}.csv": shard(at) for at in range(32)})
    source = Source("org/data", text="text")
    expected = built(bench, source, Inline(), seed=2)
    assert built(bench, source, Cluster(bench), seed=2) == expected
    assert len(expected[1]["sources"][0]["notes"]) == 20


def test_the_plans_process_maps_held_records_for_one_more_download(hub, bench):
    source, cluster = publish(hub, "jsonl", FILES["jsonl"]), Cluster(bench, maps=False)
    expected = built(bench, source, Inline())
    before = hub.bytes_sent("/train-4.jsonl")
    assert built(bench, source, cluster) == expected and cluster.held == 1500
    assert hub.bytes_sent("/train-4.jsonl") - before < 2.5 * len(FILES["jsonl"])


def test_portions_are_dropped_once_their_chunks_are_folded(hub, bench):
    built(bench, publish(hub, "jsonl", FILES["jsonl"]), cluster := Cluster(bench), shuffle=False)
    assert cluster.held == 1500 and cluster.most_kept <= 10, "of 55"


@pytest.mark.parametrize(("rows", "notes"), [(10, 0), (None, 1)])
def test_a_note_on_a_later_record_is_made_only_when_the_plan_gets_there(
    hub, bench, monkeypatch, rows, notes
):
    monkeypatch.setattr(portions, "PORTION_BYTES", 10**6)
    lines = [f"{row['text']}\t{row['note'][:400]}" for row in ROWS]
    lines[100] = 'w1 "w2\tn'
    hub.publish("org/data", {"train.tsv": "\n".join(["text\tnote", *lines]).encode()})
    source, options = Source("org/data", text="text"), {"shuffle": False, "num_samples": rows}
    files, report = built(bench, source, cluster := Cluster(bench), **options)
    assert (files, report) == built(bench, source, Inline(), **options)
    assert cluster.held and len(report["sources"][0]["notes"]) == notes


def test_damage_is_an_error_only_where_the_table_reaches_it(hub, bench):
    source = publish(hub, "jsonl.gz", FILES["jsonl.gz"][:-40])
    assert built(bench, source, Cluster(bench), shuffle=False, num_samples=9)[1]["rows"] == 9
    with pytest.raises(InvalidRequest, match=r"train-0\.jsonl\.gz is damaged"):
        built(bench, source, Cluster(bench), shuffle=False)


def test_an_export_of_another_vocabulary_is_refused_by_whoever_reads_it(hub, bench):
    label = {"format_version": 1, "tokenizer": "org/other", "vocab_size": 9, "vocabulary": None}
    rows = pa.table({"input_ids": [[7] * 100] * 300}, metadata={"calibfeed": json.dumps(label)})
    with pa.ipc.new_stream(data := io.BytesIO(), rows.schema) as writer:
        writer.write_table(rows)
    source = publish(hub, "arrow", data.getvalue())
    with pytest.raises(InvalidRequest, match="exported with the tokenizer 'org/other'"):
        built(bench, source, Cluster(bench), shuffle=False)


def test_images_in_a_shard_stay_with_whoever_reads_it(saved_tokenizer, hub, bench, tmp_path):
    media.qwen_vl(folder := tmp_path / "model", saved_tokenizer)
    images = [{"bytes": media.image_bytes(media.picture(at, 48, 48))} for at in range(2)]
    rows = [row | {"image": None} for row in ROWS]
    rows[3]["image"], rows[10]["image"] = images
    hub.publish("org/data", {"train.parquet": parquet_bytes(rows)})
    options, never = {"tokenizer": load(folder), "shuffle": False}, Cluster(bench, after=None)
    expected = built(bench, "org/data", never, **options)
    assert built(bench, "org/data", cluster := Cluster(bench), **options) == expected
    assert cluster.shapes == never.shapes and cluster.shapes[:2] == [(4, True), (7, True)]
    assert images[0]["bytes"] in never.sent and images[0]["bytes"] not in cluster.sent
