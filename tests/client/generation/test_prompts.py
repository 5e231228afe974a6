"""What the server gives as the prompts of a table."""

import tempfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import calibfeed
from calibfeed import Source
from calibfeed.generation.prompts import Prompts
from harness.manual import write_jsonl
from harness.plain_chats import ADD, CALL, QA, Q, plain, said
from harness.tables import turns


def read(table):
    with tempfile.TemporaryFile() as file:
        return list(Prompts(table, file))


def chats(table):
    return [prompt.record["messages"] for prompt in read(table)]


def test_a_chat_of_any_form_comes_without_its_last_answer(client, prompts):
    called = [*Q, said("assistant", "", tool_calls=[CALL]), said("tool", {"sum": 4})]
    records = [
        {"messages": turns("a", "b", "c", "d")},
        {"conversations": [{"from": "human", "value": "2+2?"}, {"from": "gpt", "value": "4"}]},
        {"instruction": "2+2?", "output": "4"},
        {"messages": Q, "chat_template_kwargs": {"reasoning_effort": "high"}},
        {"messages": [*called, said("assistant", "4")], "tools": [ADD]},
        "2+2?",
    ]
    found = read(client.prepare(prompts(records)))
    assert [prompt.record for prompt in found] == [
        {"messages": turns("a", "b", "c")},
        {"messages": Q},
        {"messages": Q},
        records[3],
        {"messages": called, "tools": [ADD]},
        {"messages": Q},
    ]
    assert found[1].tokens == len(plain(Q, add_generation_prompt=True))
    assert [prompt.repeats for prompt in found] == [0, 0, 1, 0, 0, 2]


@pytest.mark.parametrize("choice", [{"skip": 3}, {"like": Source(rows=["7 77 777"])}])
def test_prompts_are_those_of_the_rows_in_their_order(client, prompts, tmp_path, choice):
    asked = [f"Question {number}?" for number in range(200)]
    pq.write_table(pa.table({"q": asked, "n": range(200)}), tmp_path / "a.parquet")
    write_jsonl(tmp_path / "b.jsonl", [{"messages": turns(f"Chat {n}?", "A")} for n in range(200)])
    sources = [
        Source(tmp_path / "a.parquet", text="q", filters=[("n", ">", 50)], prompt_only=True),
        Source(tmp_path / "b.jsonl", system_prompt="Be brief.", prompt_only=True),
    ]
    table = client.prepare(prompts(sources, num_samples=12, shuffle=True, **choice))
    rows = [row.input_ids for row in table.rows()]
    assert [plain(chat, add_generation_prompt=True) for chat in chats(table)] == rows
    assert chats(client.dataset(table.id)) == chats(table)


def test_a_plain_text_that_was_cut_is_asked_as_its_row_holds_it(client, prompts):
    table = client.prepare(prompts(["abcdefghij", "abcdeé", "abc"], seq_len=7))  # One is for BOS.
    assert chats(table) == [turns("abcdef"), turns("abcde"), turns("abc")]


def test_a_chat_that_was_cut_is_asked_whole(client, prompts):
    assert chats(client.prepare(prompts([{"messages": QA}], seq_len=4))) == [Q]


def test_a_tokenizer_without_a_template_gives_chats_too(client, prompts, words):
    table = client.prepare(prompts([{"question": "w2", "answer": "w3"}], tokenizer=words))
    assert chats(table) == [turns("w2")]


def test_a_role_is_kept_only_if_the_template_knows_it(client, prompts):
    record = {"messages": [said("developer", "Be brief."), *Q]}
    template = "{% for m in messages %}{{ m.role }}{{ m.content }}{% endfor %}"
    tables = (client.prepare(prompts([record], chat_template=t)) for t in (None, template))
    assert [chats(table)[0][0]["role"] for table in tables] == ["developer", "system"]


def test_a_prompt_may_be_larger_than_a_message(client, prompts, words):
    long = {"question": "w2" + "\u3000" * 750_000 + "w3", "answer": "w4"}  # Each is 6 bytes.
    assert chats(client.prepare(prompts([long], tokenizer=words))) == [turns(long["question"])]


def test_rows_without_a_prompt_say_why(client, prompts):
    records = [{"messages": [said("assistant", "4")]}, {"input_ids": [5, 6]}]
    alone, tokens = (prompt.problem for prompt in read(client.prepare(prompts(records))))
    assert "line 1 has no turn before its answer" in alone
    assert "line 2" in tokens and "holds tokens" in tokens


@pytest.mark.parametrize(
    ("options", "remedy"),
    [({"fit": "pack"}, "fit='truncate'"), ({"compat": "auto-round"}, "without compat")],
)
def test_rows_that_are_not_single_records_are_refused(client, prompts, options, remedy):
    table = client.prepare(prompts(["abcdefgh", "ijklmnop"], seq_len=6, **options))
    with pytest.raises(calibfeed.InvalidRequest, match=f"cannot be used as prompts.*{remedy}"):
        read(table)


def test_a_table_and_files_that_the_server_has_lost_are_sent_again(client, server, prompts):
    table = client.prepare(prompts(["Lost and found?"]))
    [file] = table.manifest["recipe"]["sources"][0]["files"]
    upload = server.cache_dir / "uploads" / file["digest"]
    upload.unlink()
    with pytest.raises(calibfeed.NotFound, match=r"only tokens.*neither on this machine nor"):
        read(client.dataset(table.id))  # Only the table from `prepare` has the rows in memory.
    assert chats(table) == [turns("Lost and found?")]
    client.remove(table.id)
    assert chats(table) == [turns("Lost and found?")]


def test_a_source_that_has_changed_is_refused(client, prompts, tmp_path):
    table = client.prepare(prompts(write_jsonl(tmp_path / "a.jsonl", [{"text": "Before?"}])))
    write_jsonl(tmp_path / "a.jsonl", [{"text": "After?"}])
    with pytest.raises(calibfeed.InvalidRequest, match="no longer gives the table"):
        read(table)
    with pytest.raises(calibfeed.InvalidRequest, match=r"a\.jsonl has changed"):
        read(client.dataset(table.id))


def test_live_and_imported_tables_are_refused(client, prompts, words, name, tmp_path):
    client.writer(name, tokenizer=words).put(["w2"])
    table = client.prepare(prompts(["Carried here?"]))
    table.export(tmp_path / "a.calibfeed")
    client.remove(table.id)
    imported = client.import_table(tmp_path / "a.calibfeed")
    for kind, given in [("live", client.dataset(name)), ("imported", imported)]:
        with pytest.raises(calibfeed.InvalidRequest, match=f"The {kind} table .* only tokens"):
            read(given)
