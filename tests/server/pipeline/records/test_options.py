"""The options that say where a chat is, and the errors that suggest them."""

import ast
import re

import pyarrow.parquet as pq
import pytest

import calibfeed
from calibfeed.errors import InvalidRequest
from calibfeed.recipe import Source
from calibfeed_server.pipeline.stages.rendering import Render
from harness.models import SMOL, reference
from harness.old_packages import arrow_table
from harness.plain_chats import ADD, QA, TEMPLATE, Q, choices, plain, said
from harness.tables import build, turns
from harness.templates import byte_reference

LOG = {"request": {"system": "S", "messages": Q, "tools": [ADD]}, "response": choices("4", "5")}
TREE = {"role": "prompter", "text": "2+2?", "replies": [{"role": "assistant", "text": "4"}]}


@pytest.mark.parametrize(
    ("record", "source", "first"),
    [
        (LOG, {}, plain([said("system", "S"), *QA], tools=[ADD])),
        (LOG, {"text": "request"}, plain([said("system", "S"), *QA], tools=[ADD])),
        ({"messages": Q, "response": choices("4", "5")}, {}, plain(QA)),
        ({"messages": Q, "output": "5", "answer": "4"}, {}, plain(QA)),
        ({"messages": Q, "response": 'data: {"choices": []}'}, {}, plain(Q)),
        ({"tree_id": "t", "prompt": TREE}, {}, plain(QA)),
        ({"prompt": "2+2?", "responses": ["4", "5"]}, {}, plain(QA)),
        ({"question": "2+2?", "solution": "5", "output": "4"}, {}, plain(QA)),
        ({"incorrect": "2+2?", "correct": "4"}, {}, plain(QA)),
        ({"model_a": QA, "model_b": turns("2+2?", "5")}, {}, plain(QA)),
        ({"messages": QA, "images": ["cat.png"]}, {}, plain(QA)),
        ({"title": "2+2?", "paragraphs": [{"context": "4"}]}, {}, plain(QA)),
    ],
)
def test_an_ambiguous_record_is_refused_with_options_that_all_work(rows, record, source, first):
    with pytest.raises(InvalidRequest, match="line 1: ") as error:
        rows(record, **source)
    calls = re.findall(r"Source\(\.\.\., .*?\)", str(error.value))
    hints = [ast.parse(call, mode="eval").body.keywords for call in calls]
    results = [rows(record, **{k.arg: ast.literal_eval(k.value) for k in hint}) for hint in hints]
    assert results[0] == [first]
    assert all(results)


def test_options_are_tried_on_the_first_skipped_record_alone(tokenizer, monkeypatch):
    tried, hint = [], Render.hint
    monkeypatch.setattr(Render, "hint", lambda *given: tried.append(given) or hint(*given))
    report = build([*[LOG] * 20, QA], tokenizer, chat_template=TEMPLATE, on_bad_row="skip").report
    assert (report["dropped"], len(tried)) == ({"bad_row": 20}, 1)
    with pytest.raises(InvalidRequest) as error:
        build([LOG], tokenizer, chat_template=TEMPLATE)
    assert "Source(" in report["sources"][0]["first_bad_row"] in str(error.value)


def test_without_a_template_only_text_is_suggested(tokenizer):
    with pytest.raises(InvalidRequest, match=r"text='messages.content'") as error:
        build([{"messages": QA}], tokenizer)
    assert "messages=" not in str(error.value)
    lone = build([[said("assistant", "a b")]], tokenizer)
    assert lone.rows == [byte_reference()("a b")["input_ids"]]


def test_no_option_is_suggested_where_none_works(rows):
    with pytest.raises(InvalidRequest, match="no column is clearly the text") as error:
        rows({"sizes": [1, 2], "flags": [True]})
    assert "Source(" not in str(error.value)


def test_one_named_column_is_all_that_is_read(rows, origin):
    assert rows(LOG, messages="request.messages") == [plain(Q)]
    read = origin(LOG, messages="request.messages")
    assert (read.unread, read.unanswered) == (("response", "request.system", "request.tools"), True)


def test_named_tools_win_and_a_record_may_lack_them(rows):
    records = {"messages": QA}, {"messages": QA, "api": {"all": [ADD]}, "tools": "hammer"}
    assert rows(*records, tools="api.all") == [plain(QA), plain(QA, tools=[ADD])]
    assert rows({"q": "2+2?", "t": [ADD]}, text="q", tools="t", as_chat=True) == [
        plain(Q, tools=[ADD])
    ]
    with pytest.raises(InvalidRequest, match=r"line 1: there is no column 'api.al'"):
        rows(*records, tools="api.al")


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        (turns("a", "b", "c", "d"), turns("a", "b", "c")),
        (turns("a", "b", "c"), turns("a", "b", "c")),
        ({"question": "2+2?", "answer": "4"}, Q),
        ("2+2?", Q),
    ],
)
def test_prompt_only_ends_ready_for_the_last_answer(rows, origin, record, prompt):
    assert rows(record, QA[1:], prompt_only=True) == [plain(prompt, add_generation_prompt=True)]
    assert not origin(record, prompt_only=True).unanswered


def test_prompt_only_without_a_template_gives_the_prompts_text(tokenizer):
    table = build([{"query": "a", "answer": "b"}, "a"], tokenizer, source={"prompt_only": True})
    assert table.rows == [byte_reference()("a")["input_ids"]] * 2


@pytest.mark.parametrize(
    "options", [{"messages": []}, {"messages": ["a", ""]}, {"text": "a", "tools": "b"}]
)
def test_options_that_cannot_be_meant_are_refused(options):
    with pytest.raises(InvalidRequest, match=r"messages must|tools= needs"):
        Source("a.jsonl", **options)


def test_prompt_only_has_no_loss_mask():
    with pytest.raises(InvalidRequest, match="prompt_only leaves out the answer"):
        calibfeed.Recipe(Source("a.jsonl", prompt_only=True), tokenizer=SMOL, loss_mask="assistant")


def test_a_list_of_one_path_is_that_path():
    assert Source("a.jsonl", messages=["chosen"]) == Source("a.jsonl", messages="chosen")


def test_the_options_reach_a_server_a_recipe_file_and_the_columns_of_parquet(server, tmp_path):
    record = {"asked": Q, "said": turns("", "4", "So?", "6")[1:], "api": [ADD], "notes": "a"}
    pq.write_table(arrow_table([record]), tmp_path / "log.parquet")
    options = {"messages": ["asked", "said"], "tools": "api", "prompt_only": True}
    source = calibfeed.Source(tmp_path / "log.parquet", **options)
    recipe = calibfeed.Recipe(source, tokenizer=SMOL, num_samples=1, chat_template=TEMPLATE)
    with calibfeed.Client(server.address) as client:
        table = client.prepare(recipe)
        table.recipe.save(tmp_path / "recipe.yaml")
        assert client.prepare(calibfeed.Recipe.load(tmp_path / "recipe.yaml")).id == table.id
        [batch] = table.numpy()
    expected = reference(SMOL).apply_chat_template(
        turns("2+2?", "4", "So?"), [ADD], chat_template=TEMPLATE, add_generation_prompt=True
    )
    assert batch["input_ids"].tolist() == [expected["input_ids"]]
    assert table.report["sources"][0]["columns_left_out"] == ["notes"]
