"""Finding the parts of a chat that its template does not print, for the report."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from calibfeed_server.pipeline.items import RESULT, BadRecord, Chat, Message
from calibfeed_server.pipeline.tokenizer.marking import (
    Mark,
    Marking,
    Part,
    after_first_word,
    marks_in,
)

PARTS = ("content", "tools", "tool_calls", "tool_results", "reasoning")

_SOUGHT = 32  # A search takes the longer, the longer its needle is.


def omitted_parts(chat: Chat, text: str, render: Callable[[Chat], str]) -> set[str]:
    """Which of `PARTS` the chat has and `text`, its rendering, lacks in at least one turn."""
    found = set()
    if chat.tools:
        with contextlib.suppress(BadRecord):
            if render(replace(chat, tools=None)) == text:
                found.add("tools")
    if _are_plainly_in(text, chat.messages):
        return found
    marked = Marking(trimmed=None, others=False, blanks=False, starts=False).apply(chat.messages)
    marked = [_with_first_word_marked(message, index) for index, message in enumerate(marked)]
    with contextlib.suppress(BadRecord):
        printed = marks_in(render(replace(chat, messages=marked)))
        for index, message in enumerate(chat.messages):
            found.update(_missing(message, index, printed))
    return found


def _are_plainly_in(text: str, messages: list[Message]) -> bool:
    """Whether the messages are only words, and the text has them. Most need no other check."""
    done = 0
    for message in messages:
        words = message["content"].strip()
        if message["role"] == "tool" or "tool_calls" in message or "reasoning_content" in message:
            return False
        if "<" in words and "</think>" in words:
            return False
        start = text.find(words[:_SOUGHT], done)
        if start >= 0 and text.startswith(words, start):
            done = start + len(words)
        elif words not in text:
            return False
    return True


def _with_first_word_marked(message: Message, index: int) -> Message:
    if message["role"] != "tool" and not message["content"].strip():
        return message
    marked = {key: value for key, value in message.items() if key != RESULT}
    return marked | {"content": after_first_word(message["content"], Mark(Part.OTHER, index))}


def _missing(message: Message, index: int, printed: set[Mark]) -> Iterator[str]:
    def lacks(*parts: Part, call: int = 0) -> bool:
        return not any(Mark(part, index, call) in printed for part in parts)

    if message["role"] == "tool":
        if lacks(Part.OTHER):
            yield "tool_results"
    elif message["content"].strip() and lacks(Part.OTHER):
        # A template that prints only the end of an answer has cut off the reasoning before it.
        yield "content" if lacks(Part.WORDS) else "reasoning"
    if message["role"] == "assistant":
        if (message.get("reasoning_content") or "").strip() and lacks(Part.REASONING):
            yield "reasoning"
        for number in range(len(message.get("tool_calls") or ())):
            if lacks(Part.NAME, Part.ARGUMENT, call=number):
                yield "tool_calls"
