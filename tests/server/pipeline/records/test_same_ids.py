"""One chat gives the ids that transformers gives it, in whatever form and format it is stored."""

import io
import json
import random

import pyarrow.parquet as pq
import pytest

from harness import spellings
from harness.old_packages import arrow_table
from harness.sources import Bench, arrow_bytes, csv_bytes, jsonl
from harness.tables import build
from harness.templates import byte_reference

# It prints all that a chat holds, apart from the ids of calls, which some forms do not keep.
TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<turn>{{ m.role }}"
    "({{ m.reasoning_content }}){{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}{% endfor %}"
)
WORDS = ["sum", "Zürich", "天气", '"so"', "a,b", "two\nlines", "{x}", "[1]", "it's", "7", "\\"]
# No two have a key in common, since a columnar file has one order of keys for all its rows.
PARAMETERS = {"add": {"n": 3, "m": 4}, "weather": {"city": "Köln"}, "find": {"terms": ["a", "b"]}}


def tool(name):
    properties = {key: {"type": type(value).__name__} for key, value in PARAMETERS[name].items()}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": f"Does {name}.", "parameters": parameters}
    return {"type": "function", "function": function}


def random_chat(rng, words_alone):
    def say(role, **more):
        return {"role": role, "content": " ".join(["Say", *rng.choices(WORDS, k=3)]), **more}

    def answer(**more):
        thinks = not words_alone and rng.random() < 0.4
        return say(
            "assistant", **({"reasoning_content": say("")["content"]} if thinks else {}), **more
        )

    names = [] if words_alone else rng.sample(list(PARAMETERS), rng.randint(0, 3))
    chat = [say("system")] * rng.randint(0, 1)
    for _ in range(rng.randint(1, 3)):
        chat.append(say("user"))
        if called := rng.sample(names, rng.randint(0, len(names))):
            functions = [{"name": name, "arguments": PARAMETERS[name]} for name in called]
            calls = [{"id": f["name"], "type": "function", "function": f} for f in functions]
            chat.append(answer(tool_calls=calls, **rng.choice([{}, {"content": ""}])))
            chat += [say("tool", tool_call_id=name) for name in called]
        chat.append(answer())
    return chat, list(map(tool, names))


def table_rows(records):
    """A table has every column in every row."""
    names = dict.fromkeys(name for record in records for name in record)
    return [{**names, **record} for record in records]


def as_parquet(records):
    buffer = io.BytesIO()
    pq.write_table(arrow_table(table_rows(records)), buffer)
    return buffer.getvalue()


def as_csv(spell):
    def cell(value):
        return spell(value) if isinstance(value, (list, dict)) else value

    return lambda records: csv_bytes(
        [{name: cell(value) for name, value in row.items()} for row in table_rows(records)]
    )


FORMATS = {
    "a.jsonl": jsonl,
    "a.json": lambda records: json.dumps(records, indent=1),
    "a.csv": as_csv(json.dumps),
    "pandas.csv": as_csv(repr),
    "a.parquet": as_parquet,
    "a.arrow": lambda records: arrow_bytes(table_rows(records)),
}


@pytest.mark.parametrize("file", FORMATS)
@pytest.mark.parametrize(
    "spell", spellings.ANY_CHAT + spellings.WORDS_ALONE, ids=lambda spell: spell.__name__
)
def test_a_chat_has_the_same_ids_in_every_form_and_format(spell, file, tokenizer, tmp_path):
    rng = random.Random(f"{spell.__name__} {file}")
    chats = [random_chat(rng, spell in spellings.WORDS_ALONE) for _ in range(8)]
    expected = [
        byte_reference().apply_chat_template(chat, tools=tools, chat_template=TEMPLATE)["input_ids"]
        for chat, tools in chats
    ]
    values = Bench(tmp_path).values({file: FORMATS[file]([spell(*chat) for chat in chats])})
    table = build(values, tokenizer, chat_template=TEMPLATE, seq_len=8192)
    assert list(map(byte_reference().decode, table.rows)) == byte_reference().batch_decode(expected)
    assert table.rows == expected
    assert {finding["kind"] for finding in table.report["findings"]} <= {
        "boilerplate",
        "short_rows",
    }
