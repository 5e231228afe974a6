"""Prompts that fail, servers that do, wrong arguments, and runs that are made again."""

import contextlib
import sys

import pytest

import calibfeed
from harness.chat_servers import HANG_UP, STALL, completion, failure
from harness.plain_chats import TEMPLATE, plain, said
from harness.ports import vacant_address
from harness.tables import turns
from harness.templates import byte_reference
from harness.words import served_rows


def rows_of(letters):
    return [plain(turns(letter, letter.upper())) for letter in letters]


def test_a_rerun_fills_the_gaps_that_failures_left(generate, prompts, model_server, caplog):
    model_server.replies = {
        "a": failure(400, "Too long."),
        "c": failure(500),
        "d": HANG_UP,
        "e": completion(" "),
        "f": completion("Half", "abort"),
        "g": (200, {"choices": []}),
        "h": failure(403, "A firewall dislikes it."),
    }
    recipe = prompts(list("abcdefghi"))
    with pytest.raises(calibfeed.NotEnoughData, match=r"2 of 9 .* 7 failed.*Too long.*stays open"):
        generate(recipe, max_retries=0)
    assert "Row 0 of the prompts failed: status 400" in caplog.text
    assert model_server.asked() == list("abcdefghi")

    model_server.replies = {}
    table = generate(recipe)
    assert model_server.asked() == list("acdefgh")
    assert served_rows(table) == rows_of("biacdefgh")
    assert generate(recipe).id == table.id
    assert model_server.bodies == []


def test_allow_fewer_seals_a_table_whose_gaps_cannot_be_filled(generate, prompts, model_server):
    model_server.replies = {"b": failure(400), "c": STALL}
    recipe = prompts(list("abc"))
    with pytest.raises(calibfeed.NotEnoughData, match=r"timed out.*allow_fewer=True"):
        generate(recipe, max_retries=0, request_timeout=2)
    model_server.replies = {"b": failure(400), "c": failure(422)}
    table = generate(recipe, allow_fewer=True)
    assert (served_rows(table), table.report["answers"]["failed"]) == (rows_of("a"), 2)
    model_server.asked()
    assert generate(recipe).report["answers"]["failed"] == 2
    assert model_server.bodies == []


def test_a_table_without_any_answer_is_never_sealed(generate, prompts, model_server):
    model_server.replies = {"a": failure(400)}
    with pytest.raises(calibfeed.NotEnoughData, match="0 of 1 prompt answered"):
        generate(prompts(["a"]), allow_fewer=True)
    model_server.replies = {}
    assert served_rows(generate(prompts(["a"]))) == rows_of("a")


def test_the_retries_are_those_of_the_openai_package(generate, prompts, model_server):
    model_server.replies = {"a": iter([failure(429), completion("A")]).__next__, "b": failure(503)}
    assert served_rows(generate(prompts(list("ab")), allow_fewer=True)) == rows_of("a")
    assert model_server.asked() == list("aabbb")


def test_an_answer_that_can_be_no_row_is_dropped_and_counted(generate, prompts, model_server):
    template = "{% for m in messages %}{{ raise_exception('No') if 'B' in m.content }}.{% endfor %}"
    table = generate(prompts(list("ab")), chat_template=template)
    assert (table.num_rows, table.report["answers"]["dropped"]) == (1, 1)


def test_prompts_that_could_give_no_answer_are_not_sent(generate, prompts, model_server, name):
    recipe = prompts(["a", {"messages": turns("b" * 40)}, {"messages": [said("assistant", "c")]}])
    length = len(plain(turns("b" * 40), add_generation_prompt=True))
    told = f"1 row without a prompt.*1 prompt of up to {length} tokens.*larger seq_len"
    with pytest.raises(calibfeed.InvalidRequest, match=told):
        generate(recipe, seq_len=length)
    assert model_server.bodies == []
    table = generate(recipe, seq_len=length + 1, allow_fewer=True)  # The name is still free.
    assert (model_server.asked(), table.report["answers"]["failed"]) == (["a", "b" * 40], 1)
    with pytest.raises(calibfeed.InvalidRequest, match="holds tokens"):
        generate(prompts([{"input_ids": [5]}]), name=f"{name}/tokens", allow_fewer=True)


@pytest.mark.parametrize("remedy", ["chat_template", "tokenizer"])
def test_prompts_without_a_chat_template_cost_no_request_and_leave_the_name_free(
    generate, prompts, model_server, chat_tokenizer, tmp_path, remedy
):
    byte_reference().save_pretrained(tmp_path)
    recipe = prompts(["a"], tokenizer=tmp_path)
    with pytest.raises(calibfeed.InvalidRequest, match=r"has no chat template\. Give generate"):
        generate(recipe)
    assert model_server.bodies == []
    given = {"chat_template": TEMPLATE, "tokenizer": chat_tokenizer}[remedy]
    assert served_rows(generate(recipe, **{remedy: given})) == rows_of("a")


def test_a_table_as_a_source_of_prompts_is_told_to_pass_its_name(generate, prompts, client, name):
    client.prepare(prompts(["a"]), name=(base := f"{name}/prompts"))
    recipe = calibfeed.Recipe(f"table://{base}", num_samples=1)
    for given in (recipe, client.prepare(recipe).id):
        with pytest.raises(calibfeed.InvalidRequest, match="Pass that table's name"):
            generate(given)
    assert served_rows(generate(base)) == rows_of("a")


@pytest.mark.parametrize(
    ("options", "usual", "kind", "told"),
    [
        ({"model": "other"}, None, calibfeed.NotFound, r"'other'.*Not here.*model="),
        ({"url": "{url}/v2"}, None, calibfeed.NotFound, "ends in /v1"),
        ({"url": "http://{vacant}/v1"}, None, calibfeed.Unavailable, "Connection error"),
        ({"api_key": "wrong"}, None, calibfeed.Unauthorized, "OPENAI_API_KEY"),
        ({}, failure(400, "No top_k."), calibfeed.InvalidRequest, r"No top_k.*sampling options"),
        ({}, (200, "<html>Log in</html>"), calibfeed.InvalidRequest, "no chat completion"),
        ({}, failure(429), calibfeed.Unavailable, "lower concurrency"),
    ],
)
def test_a_fault_that_all_prompts_would_meet_stops_the_run_at_once(
    generate, prompts, model_server, monkeypatch, options, usual, kind, told
):
    monkeypatch.setenv("OPENAI_API_KEY", "right")
    model_server.usual, model_server.key = usual, "right"
    with vacant_address() as vacant, pytest.raises(kind, match=told):
        filled = {k: v.format(url=model_server.url, vacant=vacant) for k, v in options.items()}
        generate(prompts(list("abcdef")), concurrency=2, max_retries=0, allow_fewer=True, **filled)
    assert set(model_server.asked()) <= {"a", "b"}


def test_a_server_that_fails_midway_stops_the_run_and_loses_nothing(
    generate, prompts, model_server
):
    model_server.replies, model_server.usual = {"a": completion("A")}, HANG_UP
    with pytest.raises(calibfeed.Unavailable, match="Answers that came earlier are kept"):
        generate(prompts(list("abc")), max_retries=0, allow_fewer=True)
    assert model_server.asked() == list("ab")
    model_server.usual = None
    assert served_rows(generate(prompts(list("abc")))) == rows_of("abc")
    assert model_server.asked() == list("bc")


@pytest.mark.parametrize("sealed", [False, True])
def test_a_name_never_mixes_the_answers_of_two_runs(generate, prompts, model_server, sealed):
    recipe = prompts(list("ab"))
    model_server.replies = {"b": failure(400)}
    with contextlib.nullcontext() if sealed else pytest.raises(calibfeed.NotEnoughData):
        generate(recipe, allow_fewer=sealed)
    model_server.asked()
    for given, options, told in [
        (prompts(list("ac")), {}, "a run with other prompts. Pass another name="),
        (recipe, {"model": "other"}, "a run with another model"),
        (recipe, {"temperature": 0.5}, "a run with other sampling options"),
        (recipe, {"extra_body": {"top_k": 1}}, "a run with other sampling options"),
        (recipe, {"seq_len": 99}, "seq_len"),
    ]:
        with pytest.raises(calibfeed.InvalidRequest, match=told):
            generate(given, **options)
    assert model_server.bodies == []


@pytest.mark.parametrize("key", [None, "worker3-17"])
def test_the_table_of_another_writer_is_left_alone(
    generate, prompts, client, chat_tokenizer, name, key
):
    client.writer(name, tokenizer=chat_tokenizer, on_bad_row="skip").put(["Theirs."], key=key)
    with pytest.raises(calibfeed.InvalidRequest, match="rows that this generate did not put"):
        generate(prompts(["a"]))


def test_two_runs_at_once_give_each_prompt_one_row(generate, prompts, model_server):
    recipe, inner = prompts(list("abc")), []

    def overtaken():
        del model_server.replies["b"]
        inner.append(generate(recipe))
        return completion("Late", "length")

    model_server.replies = {"b": overtaken}
    table = generate(recipe)
    assert (table.id, served_rows(table)) == (inner[0].id, rows_of("abc"))
    assert table.report["answers"]["cut_by_max_tokens"] == 0


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"url": "127.0.0.1:8000"}, "url must be"),
        ({"url": "http://127.0.0.1:port"}, "url must be"),
        ({"model": ""}, "model must be"),
        ({"name": "two words"}, "cannot be the name"),
        ({"temprature": 1}, "Did you mean 'temperature'"),
        ({"temperature": -1}, "at least 0"),
        ({"concurrency": 0}, "at least 1"),
        ({"seq_len": 0}, "at least 1"),
        ({"extra_body": {"n": 2}}, "cannot set 'n'"),
        ({"seed": 1, "extra_body": {"seed": 2}}, "given twice"),
        ({"api_key": "a\nb"}, "printable ASCII"),
    ],
)
def test_a_wrong_argument_is_refused_before_any_table_is_built(generate, prompts, options, told):
    with pytest.raises(calibfeed.InvalidRequest, match=told):
        generate(prompts("./no-such-file.jsonl"), **options)


def test_other_things_than_tables_and_recipes_are_refused(generate):
    for given in (["2+2?"], __file__):
        with pytest.raises(calibfeed.InvalidRequest, match=r"pass Recipe\(path"):
            generate(given)


def test_without_openai_the_error_names_the_extra(generate, prompts, monkeypatch):
    monkeypatch.setitem(sys.modules, "openai", None)
    with pytest.raises(calibfeed.InvalidRequest, match=r"calibfeed\[openai\]"):
        generate(prompts(["a"]))
