import copy
import functools
import json
import os
import shlex

import grpc
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors import safe_open

import calibfeed
from calibfeed import InvalidRequest, Unavailable
from calibfeed.inspect import exports
from calibfeed.v1 import rows_pb2
from harness.memory import growth_during
from harness.models import BERT, GPT2, XLMR, reference
from harness.server import wait_for
from harness.tables import turns
from harness.words import served_rows

CHATS = [turns("why " * (n % 7 + 1) * 4, "so " * (n % 3 + 1)) for n in range(12)]
MASKED = {"loss_mask": "assistant"}
# Larger than a row group, a message, and what a connection holds on its way.
LARGE = [{"input_ids": [(row * at) % 251 for at in range(2000)]} for row in range(1, 301)]


def batches(dataset):
    loader = dataset.numpy(extra_columns=["position_ids", "labels"])
    return [{name: value.tolist() for name, value in batch.items()} for batch in loader]


@pytest.mark.parametrize("out", ["out.jsonl", "out.parquet", "out"])
@pytest.mark.parametrize(
    "options",
    [
        {"seq_len": 60},
        {"seq_len": 120, **MASKED},
        {"seq_len": 16, "fit": "pack", **MASKED},  # Some rows hold no word of the assistant's.
        {"seq_len": 256, "fit": "pack_whole", **MASKED},
    ],
    ids=["cut", "masked", "packed", "packed_whole"],
)
def test_the_command_that_an_export_prints_gives_the_same_rows(
    prepare, run, server, byte_tokenizer, out, options
):
    dataset = prepare(CHATS, shuffle=True, **options)
    advice = run(f"export {dataset.id[:10]} {out}").stderr.strip()
    line = advice.partition("calibfeed ")[2].replace("TOKENIZER", shlex.quote(str(byte_tokenizer)))
    again = calibfeed.Client(server.address).dataset(run(line).stdout.strip())
    assert again.id != dataset.id
    assert batches(again) == batches(dataset)


def test_other_libraries_read_the_exports(prepare, tmp_path):
    import datasets

    dataset = prepare(LARGE)
    for out in ("out.jsonl", "out.parquet", "out"):
        dataset.export(out)
    expected = [{**row, "attention_mask": [1] * 2000} for row in LARGE]
    assert list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())) == expected
    assert pq.read_table("out.parquet").to_pylist() == expected
    assert pq.read_metadata("out.parquet").num_row_groups > 1
    assert datasets.load_from_disk("out").to_list() == expected


def test_text_tokenizes_as_llama_cpp_would_into_the_rows(prepare, byte_tokenizer, tmp_path):
    dataset = prepare(CHATS)
    dataset.export("out.txt")
    text = (tmp_path / "out.txt").read_text().removesuffix("\n")
    assert reference(byte_tokenizer)(text)["input_ids"] == [
        t for r in served_rows(dataset) for t in r
    ]


def test_text_parts_unmarked_rows_and_drops_half_characters(prepare, tmp_path):
    prepare(["one two", "three 鬱"], tokenizer=GPT2, seq_len=3).export("out.txt")
    assert (tmp_path / "out.txt").read_text() == "one two\n\nthree \n"


@pytest.mark.parametrize("fit", ["pack", "full", "window"])
def test_full_rows_keep_their_places_in_the_text(prepare, run, tmp_path, fit):
    texts = [f"鬱蒼 unbelievable{' ' * n}🙂 {n} " * 9 for n in range(12)]
    dataset = prepare(texts, tokenizer=GPT2, seq_len=25, fit=fit)
    assert run(f"export {dataset.id} out.txt").stderr.endswith("--parse-special -c 25\n")
    rows, tokenizer = served_rows(dataset), reference(GPT2)
    ids = tokenizer((tmp_path / "out.txt").read_text().removesuffix("\n")).input_ids
    assert len(ids) == 25 * len(rows)
    for number, row in enumerate(rows):
        middle = tokenizer.decode(row[4:-4]).strip("\ufffd")
        assert middle in tokenizer.decode(ids[25 * number :][:25])


def test_rows_that_cannot_be_kept_in_place_are_not_said_to_be(prepare, run):
    for dataset in (prepare(CHATS), prepare(["a b c d"], tokenizer=BERT, seq_len=4)):
        assert "cut through rows" in run(f"export {dataset.id} out.txt --overwrite").stderr


def test_arrays_hold_the_rows_and_name_the_table(prepare, run):
    ragged, full = prepare(CHATS), prepare(LARGE)
    ragged.export("out.safetensors")
    with safe_open("out.safetensors", "np") as file:
        label, ids, lengths = file.metadata(), *map(file.get_tensor, ("input_ids", "lengths"))
    assert [row[:n].tolist() for row, n in zip(ids, lengths, strict=True)] == served_rows(ragged)
    assert json.loads(label["calibfeed"])["id"] == ragged.id
    full.export("out.npy")
    assert np.load("out.npy").tolist() == [row["input_ids"] for row in LARGE]
    assert "fit='pack'" in run(f"export {ragged.id} ragged.npy", 2).stderr
    assert not os.path.exists("ragged.npy")


def test_megatrons_two_files_come_together_or_not_at_all(prepare, run, tmp_path):
    id = prepare([{"input_ids": [5, 6]}, {"input_ids": [7]}]).id
    (tmp_path / "v1.2.idx").write_text("keep")
    assert "v1.2.idx exists" in run(f"export {id} v1.2 --format megatron", 2).stderr
    assert os.listdir(tmp_path) == ["v1.2.idx"]
    assert "--data-path v1.2," in run(f"export {id} v1.2.bin --overwrite").stderr
    assert np.fromfile("v1.2.bin", "<u2").tolist() == [5, 6, 7]
    assert (tmp_path / "v1.2.idx").read_bytes().startswith(b"MMIDIDX")


@pytest.mark.parametrize("out", ["out.parquet", "out"])
def test_an_export_is_refused_with_another_vocabulary(prepare, out):
    dataset = prepare(["Rain all day."], tokenizer=GPT2)
    dataset.export(out)
    with pytest.raises(InvalidRequest, match=f"tokenizer '{GPT2}', and this one has another"):
        prepare(out, tokenizer=XLMR)
    same_words = copy.deepcopy(reference(GPT2))
    same_words.chat_template = "{{ messages }}"
    assert served_rows(prepare(out, tokenizer=same_words)) == served_rows(dataset)


@pytest.mark.parametrize("out", ["out.jsonl", "out"])
def test_an_export_is_replaced_only_on_request(prepare, run, tmp_path, out):
    first, second = prepare(["first"]), prepare(["second"])
    written = json.loads(run(f"export {first.id} {out} --json").stdout)
    assert (written["path"], written["num_rows"]) == (str(tmp_path / out), 1)
    assert "--overwrite" in run(f"export {second.id} {out}", 2).stderr
    assert served_rows(prepare(out)) == served_rows(first)
    run(f"export {second.id} {out} --overwrite")
    assert served_rows(prepare(out)) == served_rows(second)
    assert os.listdir(tmp_path) == [out]


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("mine", "holds other files, such as notes.md"),
        (".", "holds other files"),
        ("mine --format jsonl", "not a plain file"),
        ("pipe.jsonl", "not a plain file"),
        ("mine/notes.md --format datasets", "not a folder"),
        ("mine/notes.md/out.jsonl", "cannot be written"),
        ("absent/out.jsonl", "does not exist"),
        ("out.jsonl.gz", "names no format"),
        ("-", "needs the path"),
        ("data://out.jsonl", "of this machine"),
    ],
)
def test_a_wrong_target_is_refused_and_nothing_is_lost(prepare, run, tmp_path, out, message):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes.md").write_text("keep")
    os.mkfifo("pipe.jsonl")
    assert message in run(f"export {prepare(['first']).id} {out} --overwrite", 2).stderr
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["mine", "notes.md", "pipe.jsonl"]
    assert (tmp_path / "mine" / "notes.md").read_text() == "keep"


def test_a_link_is_written_through(prepare, tmp_path):
    (tmp_path / "link.jsonl").symlink_to("real.jsonl")
    prepare([{"input_ids": [5]}]).export("link.jsonl")
    assert (tmp_path / "real.jsonl").read_text() == '{"input_ids":[5],"attention_mask":[1]}\n'


def test_an_unknown_format_is_refused(prepare):
    with pytest.raises(InvalidRequest, match="Did you mean 'parquet'"):
        prepare(["first"]).export("out", format="parket")


@pytest.mark.slow
def test_neither_end_holds_an_array_in_memory(start_server, tmp_path):
    server, rows = start_server(), 30_000
    ids = pa.FixedSizeListArray.from_arrays(np.arange(rows * 2048, dtype=np.int32) % 200, 2048)
    pq.write_table(pa.table({"input_ids": ids}), source := tmp_path / "ids.parquet")
    recipe = calibfeed.Recipe(source, tokenizer=GPT2, num_samples=None, shuffle=False)
    dataset = calibfeed.Client(server.address).prepare(recipe)
    for name, format in (("a.npy", None), ("a.safetensors", None), ("a.bin", "megatron")):
        export = functools.partial(dataset.export, tmp_path / name, format=format)
        assert (growth_during(export, server) < 60 * 1024**2).all(), name
        assert (tmp_path / name).stat().st_size >= 2 * rows * 2048  # 117 MiB.
        (tmp_path / name).unlink()


@pytest.fixture
def long_export(prepare, start_server):
    """A table of a server of its own, whose export cannot be sent before it is read."""
    server = start_server(max_exports=1)
    return server, prepare(LARGE * 20, at=server)


@pytest.mark.slow
@pytest.mark.parametrize("returns", [True, False])
def test_an_export_starts_again_or_leaves_the_old_file(long_export, tmp_path, monkeypatch, returns):
    server, dataset = long_export
    dataset = calibfeed.Client(server.address, timeout=60 if returns else 1).dataset(dataset.id)
    out, save, attempts = tmp_path / "exports" / "out.jsonl", exports._save, []
    out.parent.mkdir()
    out.write_text("old")

    def cut_short(responses):
        attempts.append(first := next(responses))
        yield first
        if len(attempts) == 1:
            server.kill()
            if returns:
                server.start()
        yield from responses

    monkeypatch.setattr(exports, "_save", lambda call, *rest: save(cut_short(call), *rest))
    if returns:
        dataset.export(out, overwrite=True)
        assert len(attempts) == 2
        rows = [json.loads(line)["input_ids"] for line in out.read_text().splitlines()]
        assert rows == [row["input_ids"] for row in LARGE * 20]
    else:
        with pytest.raises(Unavailable):
            dataset.export(out, overwrite=True)
        assert out.read_text() == "old"
    assert os.listdir(out.parent) == ["out.jsonl"]


@pytest.mark.slow
def test_exports_are_limited_and_an_abandoned_one_frees_its_place(long_export):
    _, dataset = long_export
    request = rows_pb2.ExportRequest(dataset_id=dataset.id, format="jsonl")

    def starts(stub):
        try:
            return next(stub.Export(request))
        except grpc.RpcError:
            return None

    with dataset.feed.connection.stub() as stub:
        stalled = stub.Export(request)
        next(stalled)
        with pytest.raises(calibfeed.LimitExceeded, match="--max-exports"):
            dataset.export("out.parquet")
        assert next(dataset.rows()).input_ids == LARGE[0]["input_ids"]
        stalled.cancel()
        assert wait_for(lambda: starts(stub)).data.startswith(b'{"input_ids":[0,1,2,')


@pytest.mark.slow
def test_an_unread_export_gives_up_its_slot_and_can_still_be_read(prepare, start_server):
    dataset = prepare(LARGE * 20, at=start_server(max_exports=1, frozen_seconds=0.2))
    request = rows_pb2.ExportRequest(dataset_id=dataset.id, format="jsonl")

    def whole(stub):
        try:
            return b"".join(message.data for message in stub.Export(request))
        except grpc.RpcError:
            return None

    with dataset.feed.connection.stub() as stub:
        unread = stub.Export(request)
        start = next(unread).data
        expected = wait_for(lambda: whole(stub))
        assert start + b"".join(message.data for message in unread) == expected
