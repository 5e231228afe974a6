"""Opening a live table, what a put keeps, and the seal."""

import asyncio
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import calibfeed
from calibfeed import InvalidRequest, NotEnoughData, NotFound, Recipe, Source
from calibfeed.cli import main
from harness import media
from harness.jobs import rows_of
from harness.live import all_numbers, new_name, numbered, open_writer
from harness.models import GPT2, SMOL, reference
from harness.words import word_tokenizer

CHAT = [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "4"}]


def test_records_of_every_form_give_the_ids_of_transformers(any_client):
    tokenizer, writer = reference(SMOL), open_writer(any_client)
    text = tokenizer("Rain all day.").input_ids
    chat = tokenizer.apply_chat_template(CHAT, return_dict=True)["input_ids"]
    first = writer.put(["Rain all day.", {"messages": CHAT}, {"input_ids": [7, 8]}])
    second = writer.put([{"instruction": "2+2?", "output": "4"}])
    writer.put(Source(rows=[{"a": "Rain", "b": "day"}], text="{a} all {b}."))
    assert (first.rows, first.tokens, first.repeated) == (3, len(text) + len(chat) + 2, False)
    assert (first.first_row, second.first_row) == (0, 3)
    assert rows_of(writer.seal()) == [text, chat, [7, 8], chat, text]


IDS = [[5, 6, 7], [8, 9, 0]]


@pytest.mark.parametrize(
    ("given", "rows"),
    [
        (np.array(IDS, np.uint16), IDS),
        (torch.tensor(IDS), IDS),
        (np.asfortranarray(np.array(IDS, np.int32)), IDS),
        ({"input_ids": IDS}, IDS),
        ([{"input_ids": row} for row in torch.tensor(IDS)], IDS),
        ([{"input_ids": torch.tensor([IDS[0]])}], IDS[:1]),
        (({"input_ids": tuple(row)} for row in IDS), IDS),
        (
            {"input_ids": torch.tensor(IDS), "attention_mask": torch.tensor(IDS) > 0},
            [[5, 6, 7], [8, 9]],
        ),
    ],
)
def test_tokens_may_come_as_arrays_tensors_or_a_tokenizer_s_batch(client, given, rows):
    writer = open_writer(client)
    writer.put(given)
    assert rows_of(writer.seal()) == rows


def test_a_put_larger_than_a_message_arrives_whole(client):
    ids = np.random.default_rng(0).integers(0, 49_000, (600, 2048))
    writer = open_writer(client)
    writer.put(ids)
    batch = next(iter(client.dataset(writer.name).numpy(layout="strided", batch_size=600)))
    assert (batch["input_ids"] == ids).all()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("one text", r"Write \[record\]"),
        ({"messages": CHAT}, r"Write \[record\]"),
        ({"input_ids": [1, 2]}, r"Write \[record\]"),
        ([[1, 2]], "must be a string or a dict"),
        (["fine", {"input_ids": [2**40]}], "record 2.*outside the tokenizer's vocabulary"),
        (["fine", {"input_ids": [1.5]}], "record 2.*whole numbers"),
        ({"input_ids": IDS, "labels": IDS[:1]}, "a row for each"),
        ({"input_ids": IDS, "pixel_values": IDS}, "put the records themselves"),
        (Source("data.jsonl"), "not a path"),
        (Source(rows=["a"], weight=2), "takes no weight="),
    ],
)
def test_a_wrong_put_says_why_and_adds_nothing(client, given, message):
    writer = open_writer(client)
    with pytest.raises(InvalidRequest, match=message):
        writer.put(given, key="one")
    assert (writer.keys(), client.dataset(writer.name).num_rows) == (set(), 0)


def test_the_report_adds_up_to_that_of_one_build(client):
    options = {"seq_len": 64, "min_len": 2, "on_bad_row": "skip", "dedupe": True}
    lengths = [1, 2, 3, 3, 40, 64, 100, 2]
    records = [{"input_ids": list(range(10, 10 + n))} for n in lengths] + [{"input_ids": [-1]}]
    writer = open_writer(client, **options)
    reports = [writer.put(part) for part in (records[:3], [], records[3:7], records[7:])]
    assert [report.dropped for report in reports] == [
        {"too_short": 1},
        {},
        {"duplicate": 2},
        {"duplicate": 1, "bad_row": 1},
    ]
    live, sealed = client.dataset(writer.name), writer.seal()
    recipe = Recipe(
        Source(rows=records), tokenizer=SMOL, num_samples=None, shuffle=False, **options
    )
    built = client.prepare(recipe)
    assert sealed.digest == built.digest
    for name in built.report.keys() - {"sources", "findings"}:
        assert live.report[name] == sealed.report[name] == built.report[name], name


def test_what_a_put_leaves_unread_is_a_finding_of_the_table(client):
    writer = open_writer(client)
    for _ in range(3):
        writer.put([{"messages": CHAT}])
    report = writer.put([{"text": "Short.", "code": "A column that is far longer than the text."}])
    assert "half_read" in {finding["kind"] for finding in report.findings}
    kinds = {finding["kind"] for finding in writer.seal().report.findings}
    assert "half_read" in kinds
    assert "plain_text" not in kinds


def test_a_key_is_taken_once_before_and_after_the_seal(any_client):
    writer = open_writer(any_client)
    writer.put(numbered(0, 2), key="a")
    first = writer.put(numbered(2, 5), key="b/../ü")
    again = any_client.writer(writer.name).put(numbered(7, 8), key="b/../ü")
    assert again == first | {"repeated": True}
    table = writer.seal()
    late = open_writer(any_client, writer.name)
    assert late.sealed
    assert late.put(numbered(7, 8), key="b/../ü") == again
    with pytest.raises(InvalidRequest, match="is sealed, so this put was refused"):
        late.put(numbered(7, 8), key="c")
    assert late.keys() == {"a", "b/../ü"}
    assert (late.seal().id, all_numbers(table.numpy(batch_size=9))) == (table.id, [[0, 1, 2, 3, 4]])


def test_writers_that_open_and_put_at_once_share_one_table(client):
    name = new_name()

    def write(worker):
        writer = open_writer(client, name)
        starts = range(worker * 10, worker * 10 + 10, 2)
        shared = writer.put(numbered(80, 81), key="everyone")
        return writer.id, shared, [writer.put(numbered(at, at + 2)).first_row for at in starts]

    with ThreadPoolExecutor(8) as pool:
        ids, shared, places = zip(*pool.map(write, range(8)), strict=True)
    assert len(set(ids)) == 1
    assert sum(not report.repeated for report in shared) == 1
    assert [t.id for t in client.datasets() if t.origin == "live" and not t.names] == []
    [got] = all_numbers(client.writer(name).seal().numpy(batch_size=100))
    assert sorted(got) == list(range(81))
    assert [got[at] for own in places for at in own] == list(range(0, 80, 2))


def test_the_sealed_id_follows_the_rows_and_not_the_puts(client):
    def sealed(*cuts):
        writer = open_writer(client)
        for start, stop in cuts:
            writer.put(numbered(start, stop), key=f"from {start}")
        return writer.name, writer.seal()

    (one, a), (two, b) = sealed((20, 26)), sealed((20, 21), (21, 26))
    assert a.id == b.id != sealed((21, 26), (20, 21))[1].id
    assert (b.origin, b.names) == ("sealed", sorted([one, two]))
    assert client.writer(two).keys() == {"from 20", "from 21"}
    assert [row.records[0].index for row in b.rows()] == list(range(6))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shuffle": False}, "order of the puts, so it takes no shuffle="),
        ({"skip": 1}, "takes no skip="),
        ({"num_samples": 5}, "takes no num_samples="),
        ({"text": "body"}, r"put\(Source\(rows=records, text="),
        ({"seqlen": 8}, "Did you mean 'seq_len'"),
        ({"seq_len": 9}, "seq_len is 8 in the table and 9 here"),
        ({}, "seq_len is 8 in the table and 2048 here"),
        ({"seq_len": 8, "tokenizer": GPT2}, "its tokenizer, .*SmolLM2.*, is another"),
        ({"seq_len": 8, "tokenizer": None}, "also needs tokenizer="),
    ],
)
def test_other_options_are_an_error(client, options, message):
    writer = open_writer(client, seq_len=8)
    with pytest.raises(InvalidRequest, match=message):
        open_writer(client, writer.name, **options)


def test_a_name_must_be_free_or_a_live_table_s(client):
    recipe = Recipe(Source(rows=numbered(0, 1)), tokenizer=SMOL, num_samples=1)
    client.prepare(recipe, name=(name := new_name()))
    with pytest.raises(InvalidRequest, match="not a live one"):
        open_writer(client, name)
    with pytest.raises(NotFound, match="To open a live one, pass tokenizer="):
        client.writer(new_name())
    with pytest.raises(InvalidRequest, match="belongs to another table"):
        client.prepare(recipe, name=open_writer(client).name)


def test_an_empty_table_stays_open(client):
    writer = open_writer(client)
    with pytest.raises(NotEnoughData, match="has no rows, so it stays open"):
        writer.seal()
    assert writer.put(numbered(0, 1)).rows == 1


def test_a_table_keeps_its_tokenizer_when_the_writer_s_is_gone(any_client, tmp_path):
    from transformers import AutoTokenizer

    loaded = AutoTokenizer.from_pretrained(word_tokenizer(tmp_path))
    writer = pickle.loads(pickle.dumps(open_writer(any_client, tokenizer=loaded)))
    (tmp_path / "tokenizer.json").unlink()
    any_client.gc(max_bytes=0)
    writer.put(["w7 w8"])
    assert [row.text for row in any_client.dataset(writer.name).rows()] == ["w7 w8"]
    assert rows_of(writer.seal()) == [[7, 8]]


def test_masks_packing_and_exclude_shape_the_rows(client):
    options = {"fit": "pack", "seq_len": 4, "loss_mask": "assistant"}
    records = [{"input_ids": [n] * 3, "loss_mask": [0, 1, 1]} for n in range(10, 16)]
    held = client.prepare(Recipe(Source(rows=records[:1]), tokenizer=SMOL, num_samples=1))
    writer = open_writer(client, exclude=[held], **options)
    assert writer.put(records).dropped["excluded"] == 1
    rest = Recipe(
        Source(rows=records[1:]), tokenizer=SMOL, num_samples=None, shuffle=False, **options
    )
    plan = {"layout": "strided", "extra_columns": ["position_ids", "labels"]}
    expected = list(client.prepare(rest).numpy(**plan))
    for batch, wanted in zip(client.dataset(writer.name).numpy(**plan), expected, strict=False):
        assert {k: v.tolist() for k, v in batch.items()} == {
            k: v.tolist() for k, v in wanted.items()
        }
        if wanted is expected[-1]:
            break
    assert len(expected) == writer.seal().num_rows > 1


@pytest.mark.filterwarnings("ignore:Padding is")
def test_a_reader_that_came_before_the_first_image_gets_the_processor_s_batch(client, tmp_path):
    processor = media.qwen_vl(tmp_path)
    writer = open_writer(client, tokenizer=tmp_path)
    batches = iter(client.dataset(writer.name).loader(layout="strided", batch_size=2))
    chats = [media.chat([media.shown(media.picture(1)), "What?"]), media.chat(["Only words."])]
    for chat in chats:
        writer.put([{"messages": chat}])
    media.assert_same(next(batches), media.own_batch(processor, chats))
    sealed = writer.seal().loader(batch_size=2)
    media.assert_same(next(iter(sealed)), media.own_batch(processor, chats))
    text_first = open_writer(client, tokenizer=tmp_path)
    text_first.put([{"messages": chats[1]}])
    with pytest.raises(InvalidRequest, match="first put had text alone"):
        text_first.put([{"messages": chats[0]}])


def test_what_needs_all_rows_waits_for_the_seal(client, tmp_path):
    writer = open_writer(client)
    writer.put(numbered(0, 3))
    live = client.dataset(writer.name)
    again = Recipe(f"table://{writer.name}", tokenizer=SMOL, num_samples=None, shuffle=False)
    for call in (
        lambda: live.export(tmp_path / "rows.jsonl"),
        lambda: client.diff(live, live),
        lambda: client.prepare(again),
    ):
        with pytest.raises(InvalidRequest, match="is live, and this needs all of its rows"):
            call()
    sealed = writer.seal()
    live.export(tmp_path / "rows.jsonl")
    assert len((tmp_path / "rows.jsonl").read_text().splitlines()) == 3
    assert client.dataset(writer.id).id == sealed.id
    assert (
        rows_of(client.prepare(again)) == rows_of(client.prepare(sealed.recipe)) == rows_of(sealed)
    )


def test_a_sealed_table_travels(client, tmp_path):
    writer = open_writer(client)
    writer.put(numbered(40, 43))
    (sealed := writer.seal()).export(tmp_path / "rows.calibfeed")
    imported = calibfeed.Client().import_table(tmp_path / "rows.calibfeed")
    assert (imported.id, rows_of(imported)) == (sealed.id, rows_of(sealed))


def test_the_commands_show_seal_and_remove_a_live_table(client, server, tmp_path):
    def run(*arguments):
        result = CliRunner().invoke(main, [*arguments, "--server", server.address])
        assert result.exit_code == 0, result.output
        return result.output

    writer = open_writer(client)
    assert "0 rows" in run("show", writer.name)
    assert "Wrote" in run("show", writer.name, "--html", str(tmp_path / "empty.html"))
    writer.put(["Snow tomorrow."])
    client.tag(writer.name, {"run": writer.id})
    assert "Snow tomorrow." in run("show", writer.id[:12])
    assert "It is live" in run("show", writer.name)
    assert "stays until" in run("pin", writer.name, "--undo")
    [listed] = json.loads(run("ls", "--tag", f"run={writer.id}", "--json"))
    assert (listed["id"], listed["num_rows"]) == (writer.id, 1)
    assert "with 1 row" in run("seal", writer.name)
    assert client.dataset(writer.name).tags == {"run": writer.id}
    assert writer.name in run("rm", writer.name)
    with pytest.raises(NotFound, match="has been removed"):
        writer.put(["Too late."])
    assert not list((server.cache_dir / "live").rglob(f"{writer.id}*"))


def test_the_async_client_writes_and_reads(server):
    async def scenario():
        client = calibfeed.AsyncClient(server.address)
        writer = await client.writer(new_name(), tokenizer=SMOL)
        loader = (await client.dataset(writer.name)).numpy(layout="strided", batch_size=2)

        async def read():
            return [batch async for batch in loader]

        reading = asyncio.create_task(read())
        await writer.put(numbered(0, 3), key="only")
        assert await writer.keys() == {"only"}
        assert isinstance(await writer.seal(), calibfeed.AsyncDataset)
        return all_numbers(await reading)

    assert asyncio.run(scenario()) == [[0, 1], [2]]
