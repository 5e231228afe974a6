"""Records to requests of OpenAI's chat API, and its responses to turns."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from calibfeed.generation.options import TEMPLATE_KWARGS

Message = dict[str, Any]

# With one of these, the server gave up on the answer.
_BROKEN_OFF = ("abort", "error", "content_filter")


class NoAnswer(Exception):
    """A response holds no answer that could go into a row. The message says why."""


@dataclass(frozen=True)
class Answer:
    turn: Message
    cut: bool  # Whether it ended at `max_tokens`, or at the end of the model's context.


def request_fields(record: dict[str, Any], template_kwargs: dict[str, Any]) -> dict[str, Any]:
    """What a request says of a prompt. `template_kwargs` win over its own, as they do in a row."""
    variables = record.get(TEMPLATE_KWARGS, {}) | template_kwargs
    shared_tools = variables.pop("tools", None)
    fields = {
        "messages": list(_messages(record["messages"])),
        "tools": record.get("tools") or shared_tools,
        TEMPLATE_KWARGS: variables,
    }
    return {name: value for name, value in fields.items() if value}


def _messages(turns: list[Message]) -> Iterator[Message]:
    """The turns as the API demands them: with JSON as text, and an id for each call and result."""
    ids = (f"call{number:05}" for number in itertools.count())  # Mistral takes nine characters.
    waiting: list[str] = []
    for turn in turns:
        message = {key: turn[key] for key in ("role", "name", "reasoning_content") if turn.get(key)}
        message["content"] = _as_text(turn["content"])
        if calls := turn.get("tool_calls"):
            waiting = [str(call.get("id") or next(ids)) for call in calls]
            message["tool_calls"] = list(map(_call, calls, waiting))
        if turn["role"] == "tool":
            id = message["tool_call_id"] = str(turn.get("tool_call_id") or [*waiting, next(ids)][0])
            waiting = [other for other in waiting if other != id]
        yield message


def _call(call: dict[str, Any], id: str) -> dict[str, Any]:
    name, arguments = call["function"]["name"], _as_text(call["function"]["arguments"])
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def read_answer(response: Any) -> Answer:
    """The assistant's turn in a chat completion. Reasoning inside its content stays there."""
    match response:
        case {"choices": [{"message": dict(message)} as choice, *_]}:
            finish = choice.get("finish_reason")
        case _:
            raise NoAnswer(f"the response is no chat completion: {response}")
    if finish in _BROKEN_OFF:
        raise NoAnswer(f"the server broke the answer off, with the finish_reason {finish!r}")
    parts = {
        "content": message.get("content") or message.get("refusal"),
        "reasoning_content": message.get("reasoning_content") or message.get("reasoning"),
        "tool_calls": message.get("tool_calls"),
    }
    said = {name: part for name, part in parts.items() if part}
    if not any(str(part).strip() for part in said.values()):
        raise NoAnswer("the answer is empty")
    return Answer({"role": "assistant", "content": "", **said}, cut=finish == "length")
