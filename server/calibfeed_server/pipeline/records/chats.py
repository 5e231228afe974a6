"""Turns in any spelling, read into the one that templates get: OpenAI's, with string contents."""

import re
from collections.abc import Mapping
from typing import Any

from calibfeed_server.pipeline.items import MEDIA_PARTS, RESULT, BadRecord, Message, Unclear
from calibfeed_server.pipeline.records import parts
from calibfeed_server.pipeline.records.columns import Columns, as_text, decoded, kind_of, parsed
from calibfeed_server.pipeline.records.tools import call_of_block, read_calls
from calibfeed_server.sources.vocabulary import REASONING as REASONING
from calibfeed_server.sources.vocabulary import fold

OPENING_ROLES = ("system", "developer")
# The role of plain text that is stored as a chat. It never reaches a template.
PLAIN_TEXT = "pretrain"

_CALLERS = ("function_call", "tool_call")
_SPEAKERS = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai", *_CALLERS),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "ipython"),
    PLAIN_TEXT: (PLAIN_TEXT,),
}
_ROLES = {name: role for role, names in _SPEAKERS.items() for name in names}
_PLAIN_ROLES = _ROLES.keys() - _CALLERS
_CHAT_ROLES = {name: _ROLES[name] for name in _PLAIN_ROLES - {PLAIN_TEXT}}
_PLAIN_KEYS = {frozenset(keys): keys for keys in (("role", "content"), ("from", "value"))}
# The keys of an object that holds a whole round, as in {"human": "2+2?", "assistant": "4"}.
_ROUND = {
    "system": ("system",),
    "user": ("human", "user", "input", "query", "question", "prompt"),
    "assistant": ("assistant", "gpt", "bot", "output", "response", "answer"),
}
# The types of the items of OpenAI's Responses API that are not messages.
_CALL_ITEMS = ("function_call", "custom_tool_call", "mcp_call")
_RESULT_ITEMS = ("function_call_output", "custom_tool_call_output")
_ITEMS = (*_CALL_ITEMS, *_RESULT_ITEMS, "reasoning")
_CONTENTS = ("content", "value", "text", "refusal")
_SAID = (*_CONTENTS, "tool_calls", "function_call", *REASONING)
# Words that a round has no place for. In {"user": "ann", "text": "Hi"}, the user is only a name.
_NOT_IN_A_ROUND = (*_SAID, "message", "utterance", "instruction")
_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)


def read_messages(value: Any) -> list[Message]:
    """The messages of one turn or a list of turns, or of their JSON."""
    turns = decoded(parsed(value, "the chat"))
    if turns is None:
        return []
    if isinstance(turns, Mapping):
        turns = _transposed(turns) or (is_turn(turns) and [turns]) or turns
    if not isinstance(turns, list):
        raise Unclear(f"a chat is a list of messages, not {kind_of(turns)}")
    if all(map(_is_role_and_words, turns)):  # LangChain's pairs, which are no rounds.
        turns = [{"role": role, "content": words} for role, words in turns]
    messages: list[Message] = []
    for turn in turns:
        if isinstance(turn, dict) and (keys := _PLAIN_KEYS.get(frozenset(turn))):  # Nearly all are.
            speaker, words = turn[keys[0]], turn[keys[1]]
            if isinstance(speaker, str) and isinstance(words, str) and speaker in _PLAIN_ROLES:
                _append(messages, {"role": _ROLES[speaker], "content": words})
                continue
        for message in _any_turn(decoded(turn)):
            _append(messages, message)
    return [dict(each) if type(each) is not dict else each for each in messages if each != _NOTHING]


def plain_messages(turns: Any) -> list[Message] | None:
    """What `read_messages` gives, if this is a list whose turns are only a speaker and words."""
    if type(turns) is not list or not turns or type(turns[0]) is not dict:
        return None
    who, what = ("role", "content") if "role" in turns[0] else ("from", "value")
    try:
        messages = [
            {"role": _CHAT_ROLES[turn[who]], "content": turn[what]}
            for turn in turns
            if len(turn) == 2 and type(turn[what]) is str
        ]
    except (KeyError, TypeError):
        return None
    return messages if len(messages) == len(turns) else None


def _is_role_and_words(turn: Any) -> bool:
    return isinstance(turn, list) and len(turn) == 2 and str(turn[0]) in _PLAIN_ROLES


def is_turn(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    return Columns(value).first(("role", "from")) is not None or value.get("type") in _ITEMS


def is_message_list(value: Any) -> bool:
    return isinstance(value, list) and any(map(is_turn, value[:2]))


def has_turns(value: Any) -> bool:
    """Whether this is a turn or a list of them, with a known speaker who says something."""
    for turn in value[:2] if isinstance(value, list) else [value]:
        if is_turn(turn):
            fields = Columns(turn)
            if (key := fields.first(("role", "from"))) is None:
                return True
            return fold(turn[key]) in _ROLES and bool(fields.present(_SAID))
    return False


def is_prompt_in_turns(value: Any) -> bool:
    """Whether a prompt is turns or the JSON of a list of them. Other JSON is the prompt's text."""
    listed = decoded(value)
    return has_turns(listed if isinstance(listed, list) else value)


def has_rounds(value: Any) -> bool:
    """Whether this is a list of rounds, each with a user's turn and its answer."""
    return isinstance(value, list) and bool(value) and all(map(_round, value))


def may_be_chat(value: Any) -> bool:
    """Whether this is a list, an object or their JSON, and not a transcript or a count."""
    if isinstance(value, str):
        return re.match(r"""\s*\[\s*([{\]]|"\{|\[["'])""", value) is not None
    return isinstance(value, (list, Mapping))


def says_nothing(messages: list[Message]) -> bool:
    return not any(
        message["content"].strip() or message.get("tool_calls") or message.get("reasoning_content")
        for message in messages
    )


class _Piece(dict[str, Any]):
    """Calls or reasoning that were stored apart from the rest of their assistant's turn."""


_NOTHING = _Piece(role="assistant", content="", reasoning_content="")


def _append(messages: list[Message], message: Message) -> None:
    """Adds a message. Calls join the assistant's turn before them, and reasoning the one after."""
    last = messages[-1] if messages else None
    if last is None or not last["role"] == message["role"] == "assistant":
        messages.append(message)
    elif isinstance(last, _Piece) and "tool_calls" not in last:
        thoughts = filter(None, (each.get("reasoning_content") for each in (last, message)))
        if thought := "\n\n".join(thoughts):
            message["reasoning_content"] = thought
        messages[-1] = message
    elif isinstance(message, _Piece) and "tool_calls" in message:
        last["content"] += message["content"]
        last["tool_calls"] = [*last.get("tool_calls", ()), *message["tool_calls"]]
    elif all("loss_scale" in each and "tool_calls" not in each for each in (last, message)):
        last["content"] += message["content"]  # ms-swift splits one answer to weigh its pieces.
        if last.get("weight") != message.get("weight"):
            last[parts.PARTLY_LEARNED] = True
    else:
        messages.append(message)


def _transposed(columns: Mapping[Any, Any]) -> list[Any] | None:
    """The turns of an object of lists, which is how `datasets` stores a Sequence of objects."""
    lengths = {len(values) if isinstance(values, list) else None for values in columns.values()}
    if len(lengths) != 1 or None in lengths:
        return None
    return [dict(zip(columns, turn, strict=True)) for turn in zip(*columns.values(), strict=True)]


def _any_turn(turn: Any) -> list[Message]:
    if isinstance(turn, Mapping):
        fields = Columns(turn)
        if (role_key := fields.first(("role", "from"))) is not None:
            return _spoken(fields, role_key)
        if isinstance(kind := turn.get("type"), str):
            return _spoken(fields, "type") if kind in _PLAIN_ROLES else _item(turn)
    if spoken := _round(turn):
        return [{"role": role, "content": as_text(words, role)} for role, words in spoken]
    if isinstance(turn, Mapping):
        raise Unclear(f"a message has no 'role' or 'from'; its keys are {Columns(turn).listed()}")
    raise Unclear(f"a message is an object with a role and content, not {kind_of(turn)}")


def _round(turn: Any) -> list[tuple[str, Any]]:
    """The roles and words of a pair such as ["2+2?", "4"], or nothing if it is not one."""
    if isinstance(turn, list) and len(turn) == 2:
        found = dict(zip(("user", "assistant"), turn, strict=True))
    elif isinstance(turn, Mapping):
        fields = Columns(turn)
        found = {role: fields.take(fields.filled(names)) for role, names in _ROUND.items()}
        if Columns(fields.unread()).filled(_NOT_IN_A_ROUND) is not None:
            return []
    else:
        return []
    spoken = [(role, words) for role, words in found.items() if words is not None]
    return spoken if all(isinstance(words, (str, int, float)) for _, words in spoken) else []


def _item(item: Mapping[Any, Any]) -> list[Message]:
    """The messages of an item that has a type and no role, as in OpenAI's Responses API."""
    kind, call = item["type"], item.get("call_id") or item.get("id")
    if kind == "reasoning":
        thought = parts.words_of(item.get("content") or item.get("summary"), "\n\n")
        return [_Piece(_NOTHING, reasoning_content=thought)]
    if kind in _RESULT_ITEMS:
        return parts.tool_result(call, item.get("output"))
    if kind in _CALL_ITEMS:
        result = parts.tool_result(call, item["output"]) if item.get("output") else []
        return [_Piece(role="assistant", content="", tool_calls=[call_of_block(item)]), *result]
    raise BadRecord(
        f"a message has no 'role' or 'from', and its type {kind!r:.80} is not reasoning, a "
        "function's call or its output"
    )


def _spoken(fields: Columns, role_key: Any) -> list[Message]:
    """The message of a turn that names its speaker, after those of any results in its parts."""
    speaker = fold(fields.take(role_key))
    if speaker not in _ROLES:
        raise BadRecord(
            f"unknown role {fields.record[role_key]!r:.80}; expected system, developer, user, "
            "assistant or tool"
        )
    content = fields.take(fields.filled(_CONTENTS) or fields.first(_CONTENTS))
    rest = {key: value for key, value in fields.unread().items() if value is not None}
    for key in (MEDIA_PARTS, RESULT, "role", "content"):
        rest.pop(key, None)
    message: Message = {"role": _ROLES[speaker], "content": "", **rest}
    if name := next((name for name in REASONING if message.get(name)), None):
        message["reasoning_content"] = parts.words_of(message[name])
    elif not isinstance(message.get("reasoning_content", ""), str):
        del message["reasoning_content"]
    if message["role"] == "assistant" and not parts.is_learned(rest):
        message["weight"] = 0
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if speaker in _CALLERS and not calls:
        thought = _THOUGHT.match(content) if isinstance(content, str) else None
        content, calls = (thought[0], content[thought.end() :]) if thought else (None, content)
    if calls := read_calls(calls):
        message["tool_calls"] = calls
    messages = parts.with_content(message, content)
    if says_nothing(messages) and not fields.present(("content", "value")):
        _refuse_unread_text(rest)
    return [_Piece(message)] if speaker in _CALLERS and calls else messages


def _refuse_unread_text(rest: Mapping[Any, Any]) -> None:
    """A message whose words are under a key that we do not know must not pass as empty."""
    for key, value in rest.items():
        if key not in ("name", "tool_call_id", "id") and value and isinstance(value, (str, list)):
            raise BadRecord(f"a message has {key!r:.80} but no 'content' or 'value'")
