"""Plain chats skip transformers' copies, and get its text in its sandbox all the same."""

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment
from transformers import PreTrainedTokenizerFast

from calibfeed.errors import InvalidRequest
from calibfeed_server.pipeline.tokenizer.plain_chats import plain_renderer
from harness.tables import build, turns, wrap
from harness.templates import FAMILIES, byte_reference, stock


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "tools only"])
@pytest.mark.parametrize("prompt", [False, True])
def test_the_short_way_gives_the_text_of_transformers(family, prompt):
    reference, options = byte_reference(), {"enable_thinking": False, "eos_token": "<|own|>"}
    chat = [{"role": "system", "content": "Be brief."}, *turns(" a\n", "<think>b</think>é", "c")]
    renderer = plain_renderer(reference, stock(family), options)
    assert renderer.render(chat, prompt) == reference.apply_chat_template(
        chat, chat_template=stock(family), tokenize=False, add_generation_prompt=prompt, **options
    )


@pytest.mark.parametrize("more", [{"name": None}, {"content": None}, {"content": [{"text": "a"}]}])
def test_any_other_message_is_left_to_transformers(more):
    renderer = plain_renderer(byte_reference(), "{{ messages }}", {})
    assert renderer.render([turns("a")[0] | more], False) is None


def test_a_class_with_its_own_way_of_rendering_keeps_it():
    class Shouting(PreTrainedTokenizerFast):
        def apply_chat_template(self, conversation, tokenize=True, **options):
            text = super().apply_chat_template(conversation, tokenize=False, **options)
            return text.replace("quiet", "LOUD")

    reference = Shouting(tokenizer_object=byte_reference().backend_tokenizer)
    assert plain_renderer(reference, "{{ messages[0].content }}", {}) is None


@pytest.mark.parametrize("reach", ["messages.append(1)", "messages[0].content.__class__.__mro__"])
def test_the_sandbox_still_refuses_what_the_probes_did_not_reach(reach):
    template = "{{ messages[0].content.strip() }}{% if messages[0].content == 'b' %}{{ "
    template += reach + " }}{% endif %}"
    for _ in range(2):
        with pytest.raises(InvalidRequest, match="unsafe"):
            build([turns("a"), turns("b")], wrap(byte_reference()), chat_template=template)


def test_attributes_are_those_that_the_sandbox_gives():
    template = (
        "{% set own = {'items': 1, 'get': 2, 'a': 3, '_b': 4} %}{{ own.a }}{{ own._b }}{{ own.c }}"
        "{{ own.items() | list }}{{ own.get('a') }}{% for m in messages %}{{ m.role }}{{ m.name }}"
        "{{ [loop.first, loop.last, loop.index, loop.index0, loop.length, loop.revindex] }}"
        "{{ loop._after is defined }}{{ m.pop is defined }}{{ m.__class__ is defined }}{% endfor %}"
    )
    chat = turns("a", "b", "c")
    expected = ImmutableSandboxedEnvironment().from_string(template).render(messages=chat)
    assert plain_renderer(byte_reference(), template, {}).render(chat, False) == expected
