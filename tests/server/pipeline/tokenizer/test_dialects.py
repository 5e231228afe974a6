"""A canonical chat reaches each template in the spelling that the template reads."""

import json

import pytest

from calibfeed.recipe import Recipe
from calibfeed_server.pipeline.items import RESULT, BadRecord, Chat
from calibfeed_server.pipeline.tokenizer.masks import AssistantFinder
from calibfeed_server.pipeline.tokenizer.templates import ChatTemplate
from calibfeed_server.runtime.settings import Settings
from harness.tables import turns, wrap
from harness.templates import byte_reference, stock

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
ADD = {"type": "function", "function": {"name": "add", "arguments": {"n": 3}}}
CALL = {"role": "assistant", "content": "", "tool_calls": [ADD]}
THOUGHT = {"role": "assistant", "content": "4", "reasoning_content": "Add."}


def template(source, **options):
    recipe = Recipe("unused", tokenizer="unused", chat_template=source, **options)
    return ChatTemplate(wrap(byte_reference()), recipe, Settings())


def each(body):
    return "{% for m in messages %}" + body + "<|end|>{% endfor %}"


def of_transformers(source, messages, **options):
    reference = byte_reference()
    return reference.apply_chat_template(messages, chat_template=source, tokenize=False, **options)


@pytest.mark.parametrize(
    ("source", "role"),
    [
        (each("{{ 'D' if m.role == 'developer' else m.role }} {{ m.content }}"), "developer"),
        (each("{{ m.role }} {{ m.content }}"), "system"),
        (each("{{ raise_exception('No') if m.role == 'developer' }}{{ m | tojson }}"), "system"),
    ],
)
def test_the_developer_is_kept_only_for_a_template_that_knows_the_role(source, role):
    chat = Chat([{"role": "developer", "content": "Be brief."}, *turns("a")])
    expected = of_transformers(source, [{"role": role, "content": "Be brief."}, *turns("a")])
    assert template(source).render(chat) == expected


def parts(key):
    return (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        "{{ '(' + p.KEY + ')' if p.type == 'thinking' else p.text }}{% endfor %}{% endif %}"
    ).replace("KEY", key)


@pytest.mark.parametrize(
    "body",
    [
        *(
            "{{ '(' + m.KEY + ')' if m.KEY }}{{ m.content }}".replace("KEY", key)
            for key in ("reasoning_content", "thinking", "reasoning")
        ),
        parts("thinking"),
        parts("text"),
    ],
)
def test_reasoning_is_given_as_the_template_reads_it(body):
    chat, reader = Chat([*turns("a"), THOUGHT]), template(each("<|start|>{{ m.role }}: " + body))
    text = reader.render(chat)
    assert text == "<|start|>user: a<|end|><|start|>assistant: (Add.)4<|end|>"
    assert reader.omitted(chat, text) == ()
    [(start, end)] = AssistantFinder(reader).spans(chat, text)
    assert text[start:end] == "(Add.)4<|end|>"


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content }}",
        "{{ m.content if m.content is string else m.content | map(attribute='text') | join }}",
    ],
)
def test_reasoning_is_not_forced_on_a_template_that_has_no_place_for_it(body):
    chat, reader = Chat([*turns("a"), THOUGHT]), template(each(body))
    assert reader.render(chat) == "a<|end|>4<|end|>"
    assert reader.omitted(chat, reader.render(chat)) == ("reasoning",)


@pytest.mark.parametrize("result", [{"sum": 4, "unit": "é"}, [{"sum": 4}], [1, 2]])
@pytest.mark.parametrize(
    "printed",
    [
        "m.content | tojson",
        "m.content if m.content is string else m.content | tojson",
        "m.content",
        "m.content + ''",
        "m.content if m.content is string else m.content | map(attribute='text') | join",
    ],
)
def test_an_object_as_a_result_is_printed_as_json_once(printed, result):
    as_json = json.dumps(result, ensure_ascii=False)
    reply = {"role": "tool", "content": as_json, RESULT: result}
    reader = template(each("{{ (" + printed + ") if m.role == 'tool' else m.content }}"))
    chat = Chat([*turns("a"), CALL, reply, *turns("", "b")[1:]])
    assert reader.render(chat) == f"a<|end|><|end|>{as_json}<|end|>b<|end|>"
    assert reader.omitted(chat, reader.render(chat)) == ("tool_calls",)


@pytest.mark.parametrize("result", [{"sum": 4}, {"a": ["b"]}, [1, 2], {}])
def test_an_object_as_a_result_is_not_selected(result):
    reply = {"role": "tool", "content": json.dumps(result), RESULT: result}
    chat, reader = Chat([*turns("a"), CALL, reply, CALL]), template(stock("llama"))
    text = reader.render(chat)
    plain = [*turns("a"), CALL, {"role": "tool", "content": result}, CALL]
    assert text == of_transformers(stock("llama"), plain)
    found = [text[start:end] for start, end in AssistantFinder(reader).spans(chat, text)]
    assert found == [json.dumps(ADD["function"]) + "<|eom|>"] * 2


def test_private_keys_do_not_reach_the_template():
    answer = {"role": "assistant", "content": "b", "weight": 0, "name": "Bo"}
    chat = Chat([answer, {"role": "tool", "content": "{}", RESULT: {}}])
    text = template(each("{{ m.keys() | join(' ') }}")).render(chat)
    assert text == "role content name<|end|>role content<|end|>"


def test_a_template_that_needs_tools_is_understood_too():
    source = "{{ tools | length }}" + each("{{ m.content[0].text + '' }}")
    assert template(source).render(Chat(turns("a", "b"), TOOLS)) == "1a<|end|>b<|end|>"


def test_a_records_options_apply_and_the_recipes_win():
    reader = template("{{ effort }} {{ mood }}", template_kwargs={"mood": "calm"})
    assert reader.render(Chat(turns("a"), None, {"effort": "high", "mood": "wild"})) == "high calm"
    assert reader.render(Chat(turns("a"))) == " calm"


@pytest.mark.parametrize(
    "name", ["chat_template", "tokenize", "messages", "conversation", "tools", "eos_token"]
)
def test_a_record_that_names_a_reserved_argument_is_a_bad_row(name):
    with pytest.raises(BadRecord, match=f"chat_template_kwargs cannot set '{name}'"):
        template(stock("phi")).render(Chat(turns("a"), None, {name: "{{ 1 }}"}))


def test_a_record_whose_options_break_the_template_is_a_bad_row():
    with pytest.raises(BadRecord, match="chat_template_kwargs make the template fail"):
        template("{{ [].append(1) if odd }}").render(Chat(turns("a"), None, {"odd": True}))


def test_a_prompt_ends_with_the_assistants_header():
    source = each("{{ m.content }}") + "{{ '<|bot|>' if add_generation_prompt }}"
    assert template(source).render(Chat(turns("a")), prompt=True) == "a<|end|><|bot|>"


INLINE = "<think>\nAdd.\n</think>\n4"
RESULT_TURN = {"role": "tool", "content": "4"}


@pytest.mark.parametrize(
    ("family", "messages", "expected"),
    [
        ("qwen", turns("a", INLINE, "b", "6"), ("reasoning",)),
        ("qwen", turns("a", INLINE, "b", INLINE), ("reasoning",)),
        ("qwen", [*turns("a"), THOUGHT, *turns("b"), THOUGHT], ("reasoning",)),
        ("qwen", turns("a", INLINE), ()),
        ("qwen", turns("a", "<think>\n\n</think>\n\n4", "b", "6"), ()),
        ("phi", turns("a", INLINE, "b", "6"), ()),
        ("llama", [*turns("a"), CALL | {"content": "a"}], ("content",)),
        ("llama", [*turns("a"), CALL | {"tool_calls": [ADD, ADD]}], ("tool_calls",)),
        ("no tools", [*turns("a"), CALL, RESULT_TURN], ("tool_calls", "tool_results")),
    ],
)
def test_what_the_template_drops_from_any_turn_is_reported(family, messages, expected):
    chat, reader = Chat(messages), template(stock(family))
    text = reader.render(chat)
    assert text == of_transformers(stock(family), messages)
    assert reader.omitted(chat, text) == expected
