"""Records from Parquet, Arrow and `datasets` give the rows of the JSON that they were made from."""

import io
import json

import pytest

from calibfeed.prepare.memory_rows import write_rows
from harness.hub import parquet_bytes
from harness.old_packages import arrow_table
from harness.plain_chats import TEMPLATE, plain, said
from harness.sources import arrow_bytes, jsonl
from harness.tables import build, word_tokenizer, wrap
from harness.templates import byte_reference


def chat(name, arguments, properties, result="4"):
    schema = {"type": "object", "properties": properties}
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    turns = [said("user", "Go."), said("assistant", "", tool_calls=[call]), said("tool", result)]
    tool = {"type": "function", "function": {"name": name, "parameters": schema}}
    return {"messages": [*turns, said("assistant", "Done.")], "tools": [tool]}


CHATS = [
    chat("add", {"a": 2, "b": 2.0}, {"a": {"type": "integer"}, "b": {"type": "number"}}),
    chat("rain", {"at": {"city": "Köln"}}, {"at": {"type": "object", "default": None}}),
    chat("rain", {"at": {"zip": 7}, "days": [None, {"n": 1}]}, {"days": {"items": {"min": 1}}}),
    chat("rain", {"days": [{"all": True}]}, {"days": {"items": {"max": 2}}}),
    chat("now", {}, {}),
]


@pytest.fixture(params=["parquet", "arrow", "Dataset"])
def stored(request, tmp_path):
    def files(records):
        if request.param != "Dataset":
            write = parquet_bytes if request.param == "parquet" else arrow_bytes
            return {f"a.{request.param}": write(records)}
        from datasets import Dataset

        write_rows(Dataset(arrow_table(records)), tmp_path / "rows")
        return {"rows.jsonl": (tmp_path / "rows").read_bytes()}

    return files


def assert_plain(values, chats):
    rows = build(values, wrap(byte_reference()), chat_template=TEMPLATE).rows
    expected = [plain(one["messages"], tools=one["tools"]) for one in chats]
    assert byte_reference().batch_decode(rows) == byte_reference().batch_decode(expected)
    assert rows == expected


def test_no_chat_gains_the_keys_of_another(bench, stored):
    assert_plain(bench.both_ways(stored(CHATS)), CHATS)


def test_calls_stored_as_json_text_keep_what_typed_columns_lose(bench, stored):
    arguments = [{"a": 2, "b": None}, {"b": "x", "a": 2.5}]
    records = [chat("f", json.dumps(each), {"a": {"type": "number"}}) for each in arguments]
    chats = [chat("f", each, {"a": {"type": "number"}}) for each in arguments]
    assert_plain(bench.values(stored(records)), chats)
    assert not bench.stream.notes.shown()


def test_typed_arguments_get_a_note(bench):
    bench.values({"a.parquet": parquet_bytes(CHATS)})
    assert "store them as JSON text" in bench.stream.notes.shown()[0]


def test_a_json_feature_keeps_its_nulls(tmp_path):
    from datasets import Dataset, Features, Json

    rows = [{"v": {"a": None, "b": 1}}, {"v": {"c": 2.5}}]
    write_rows(Dataset.from_list(rows, Features({"v": Json()})), tmp_path / "rows")
    assert list(map(json.loads, (tmp_path / "rows").read_text().splitlines())) == rows


def test_a_time_that_arrow_parsed_is_text_again(bench):
    from pyarrow.json import read_json

    chats = [chat("book", {"at": "2025-01-31T09:30:00"}, {"at": {"type": "string"}})]
    records = read_json(io.BytesIO(jsonl(chats))).to_pylist()
    assert_plain(bench.values({"a.parquet": parquet_bytes(records)}), chats)


def test_a_path_to_a_null_is_empty_as_in_json(bench):
    rows = [{"m": {"a": a, "b": [{"c": a}]}, "t": "w2"} for a in ("w1", None)]
    source = {"text": "{m.a} {m.b.c} {t}"}
    columnar, text = (
        build(bench.values(files, shuffle=True, **source), word_tokenizer(), source=source).rows
        for files in ({"a.parquet": parquet_bytes(rows)}, {"a.jsonl": jsonl(rows)})
    )
    assert sorted(columnar) == sorted(text) == [[7, 7, 8], [8]]


def test_unread_columns_without_values_are_not_left_out(bench):
    row = {"t": "w1", "null": None, "blank": "", "list": [], "zero": 0}
    rows = [{**row, "once": None}, {**row, "blank": None, "once": "x"}]
    for files in ({"a.parquet": parquet_bytes(rows)}, {"a.arrow": arrow_bytes(rows)}):
        table = build(bench.values(files, text="t"), word_tokenizer(), source={"text": "t"})
        assert set(table.report["sources"][0]["columns_left_out"]) == {"zero", "once"}
