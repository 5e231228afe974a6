"""What `generate` sends, and the rows that it makes of the answers."""

import asyncio
import json
import threading

import pytest

import calibfeed
from calibfeed.live.writers import Writer
from harness.chat_servers import MODEL, completion, failure
from harness.plain_chats import ADD, CALL, TEMPLATE, Q, plain, said
from harness.tables import turns
from harness.words import served_rows

SENT_CALL = CALL | {"function": {"name": "add", "arguments": '{"n": 2}'}}


def test_each_prompt_and_its_answer_are_a_row_of_a_sealed_table(generate, prompts, client, name):
    table = generate(prompts(["one?", {"messages": turns("two?", "Not the model's.")}]))
    assert served_rows(table) == [plain(turns("one?", "ONE?")), plain(turns("two?", "TWO?"))]
    assert client.dataset(name).id == table.id
    assert table.manifest["origin"]["kind"] == "sealed"
    assert table.report["answers"] == {
        "prompts": 2,
        "answered": 2,
        "asked": 2,
        "failed": 0,
        "dropped": 0,
        "cut_by_max_tokens": 0,
        "cut_by_seq_len": 0,
    }
    for sealed in (table, name):
        with pytest.raises(calibfeed.InvalidRequest, match=r"sealed table .* holds only tokens"):
            generate(sealed, name=f"{name}/again")


def test_prompts_may_be_a_table_or_its_name_or_id(generate, prompts, client, name):
    table = client.prepare(prompts(["one?"]), name=f"{name}/prompts")
    calls = [(table, {"server": None}), (f"{name}/prompts", {}), (table.id[:12], {})]
    for number, (given, options) in enumerate(calls):
        answers = generate(given, name=f"{name}/{number}", **options)
        assert served_rows(answers) == [plain(turns("one?", "ONE?"))]


def test_reasoning_and_tool_calls_are_in_the_rows(generate, prompts, model_server):
    model_server.replies = {
        "a": completion("4", reasoning_content="Add."),
        "b": completion("4", reasoning="Add.", reasoning_content=None, tool_calls=[]),
        "c": completion("<think>Add.</think>4"),
        "d": completion(None, "tool_calls", tool_calls=[SENT_CALL]),
        "e": completion(None, "length", reasoning="Let me"),
        "f": completion(None, refusal="I will not."),
    }
    expected = [
        said("assistant", "4", reasoning_content="Add."),
        said("assistant", "4", reasoning_content="Add."),
        said("assistant", "<think>Add.</think>4"),
        said("assistant", "", tool_calls=[CALL]),
        said("assistant", "", reasoning_content="Let me"),
        said("assistant", "I will not."),
    ]
    table = generate(prompts([{"messages": turns(words), "tools": [ADD]} for words in "abcdef"]))
    assert served_rows(table) == [
        plain([*turns(words), answer], tools=[ADD])
        for words, answer in zip("abcdef", expected, strict=True)
    ]
    assert {json.dumps(body["tools"]) for body in model_server.bodies} == {json.dumps([ADD])}


def test_reasoning_that_the_template_drops_is_told_of(generate, prompts, model_server, caplog):
    model_server.usual = completion("4", reasoning_content="Add them up.")
    generate(prompts(["a"]), chat_template=TEMPLATE.replace("{{ m.reasoning_content }}", ""))
    assert "does not print parts of" in caplog.text


def test_earlier_calls_are_sent_as_the_api_demands(generate, prompts, model_server):
    bare = {"type": "function", "function": CALL["function"]}
    earlier = [*Q, said("assistant", "", tool_calls=[CALL, bare], weight=0)]
    results = [said("tool", {"sum": 4}), said("tool", "four")]
    table = generate(prompts([{"messages": earlier + results}]))
    [(question, calls, first, second)] = (body["messages"] for body in model_server.bodies)
    made_up = calls["tool_calls"][1]["id"]
    assert [question] == Q
    assert calls == said("assistant", "", tool_calls=[SENT_CALL, SENT_CALL | {"id": made_up}])
    assert first == said("tool", '{"sum": 4}', tool_call_id="c")
    assert second == said("tool", "four", tool_call_id=made_up) and made_up != "c"
    chat = [*earlier, said("tool", '{"sum": 4}'), results[1], said("assistant", "FOUR")]
    assert served_rows(table) == [plain(chat)]  # The row has no id that its record lacked.


def test_only_the_sampling_options_that_were_given_are_sent(generate, prompts, model_server, name):
    sampling = {"temperature": 0, "top_p": 0.9, "max_tokens": 7, "seed": 3}
    generate(prompts(["2+2?"]), **sampling, stop="\n", extra_body={"top_k": 20})
    generate(prompts(["2+2?"]), name=f"{name}/bare", url=f"{model_server.url}/chat/completions")
    bare = {"model": MODEL, "messages": Q}
    assert model_server.bodies == [bare | sampling | {"stop": ["\n"], "top_k": 20}, bare]


def test_equal_prompts_are_separate_rows_with_their_own_seeds(generate, prompts, model_server):
    assert generate(prompts(["a", "b", "a", "a"]), seed=5).num_rows == 4
    assert [body["seed"] for body in model_server.bodies] == [5, 5, 6, 7]


@pytest.mark.parametrize(
    ("given", "effort"),
    [
        ({}, "low"),
        ({"template_kwargs": {"reasoning_effort": "high"}}, "high"),
        ({"extra_body": {"chat_template_kwargs": {"reasoning_effort": "high"}}}, "high"),
        ({"template_kwargs": None}, "its own"),
    ],
)
def test_the_model_and_the_rows_get_one_set_of_template_variables(
    generate, prompts, model_server, given, effort
):
    record = {"messages": Q, "chat_template_kwargs": {"reasoning_effort": "its own"}}
    table = generate(prompts([record], template_kwargs={"reasoning_effort": "low"}), **given)
    assert model_server.bodies[0]["chat_template_kwargs"] == {"reasoning_effort": effort}
    assert served_rows(table) == [plain(turns("2+2?", "2+2?"), reasoning_effort=effort)]


def test_another_tokenizer_and_template_may_shape_the_rows(generate, prompts, model_server, words):
    model_server.usual = completion("w8 w9")
    template = "{% for m in messages %}{{ m.content }} w2 {% endfor %}"
    table = generate(prompts(["w7"]), tokenizer=words, chat_template=template, seq_len=4)
    assert served_rows(table) == [[7, 2, 8, 9]]


def test_a_mask_may_select_the_answers(generate, prompts):
    [row] = generate(prompts(["one?"]), loss_mask="assistant").rows()
    selected = "".join(piece.text for piece in row.pieces if piece.selected)
    assert "ONE?" in selected and "one?" not in selected


def test_cut_answers_are_kept_and_counted_also_by_a_rerun(generate, prompts, model_server, caplog):
    model_server.replies = {
        "a": completion("Sto", "length"),
        "b": completion("x" * 50),
        "c": completion("y" * 50, "length"),
        "d": completion("z" * 50),
    }
    recipe = prompts(list("abcde"), seq_len=40)
    table = generate(recipe)
    assert served_rows(table)[:2] == [plain(turns("a", "Sto")), plain(turns("b", "x" * 50))[:40]]
    assert "5 of 5 prompts answered, 0 failed; 2 cut by max_tokens, 3 by seq_len." in caplog.text
    counts = table.report["answers"]
    assert (counts["cut_by_max_tokens"], counts["cut_by_seq_len"]) == (2, 3)
    assert generate(recipe).report["answers"] == counts | {"asked": 0}


def test_a_stop_just_after_any_put_leaves_the_counts_of_cuts_exact(
    generate, prompts, model_server, monkeypatch, client, name
):
    model_server.usual, real = completion("x" * 50, "length"), Writer._put
    recipe = prompts(list("abc"), seq_len=40)

    def put_and_stop(*arguments):
        real(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Writer, "_put", put_and_stop)
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                generate(recipe)
    counts = generate(recipe).report["answers"]
    assert (counts["asked"], counts["cut_by_max_tokens"], counts["cut_by_seq_len"]) == (1, 3, 3)
    assert len(client.writer(name).keys()) == 3


def test_cuts_that_are_puts_of_their_own_are_counted_once(
    generate, prompts, model_server, client, name
):
    """That is how the tables of earlier releases hold them."""
    recipe = prompts(list("abc"), seq_len=40)
    model_server.replies = {"b": failure(400), "c": completion("Sto", "length")}
    with pytest.raises(calibfeed.NotEnoughData):
        generate(recipe)
    writer = client.writer(name)
    row = min(writer.keys()).replace("/0/answer", "/1")
    writer.put([{"messages": turns("b", "x" * 50)}], key=f"{row}/answer")
    for fact in ("cut_by_max_tokens", "cut_by_seq_len"):
        writer.put([], key=f"{row}/{fact}")
    counts = generate(recipe).report["answers"]
    assert (counts["asked"], counts["cut_by_max_tokens"], counts["cut_by_seq_len"]) == (0, 2, 1)


def test_as_many_requests_as_concurrency_are_under_way(generate, prompts, model_server):
    together, under_way, most = threading.Barrier(3), [], []

    def reply():
        under_way.append(1)
        together.wait(60)
        most.append(len(under_way))
        together.wait(60)
        under_way.pop()
        return completion("Yes.")

    model_server.usual = reply
    table = generate(prompts(list("abcdefghi")), concurrency=3)
    assert sorted(served_rows(table)) == sorted(plain(turns(one, "Yes.")) for one in "abcdefghi")
    assert set(most) == {3}


def test_it_works_inside_a_running_event_loop(generate, prompts):
    async def cell():
        return generate(prompts(["one?"]))

    assert served_rows(asyncio.run(cell())) == [plain(turns("one?", "ONE?"))]


def test_a_rank_reads_answers_while_others_are_made(generate, prompts, model_server, client, name):
    seen = []

    def after_a_read():
        batch = next(iter(client.dataset(name).numpy(layout="strided", dp_size=1)))
        seen.append(batch["input_ids"][0].tolist())
        return completion("B")

    model_server.replies = {"b": after_a_read}
    assert generate(prompts(list("ab"))).num_rows == 2
    assert seen == [plain(turns("a", "A"))]
