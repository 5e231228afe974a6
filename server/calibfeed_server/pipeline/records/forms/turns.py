"""Records with a column of turns, such as OpenAI's `messages` and ShareGPT's `conversations`."""

from typing import Any

from calibfeed_server.pipeline.items import BadRecord, Chat, Message, Unclear
from calibfeed_server.pipeline.records import chats
from calibfeed_server.pipeline.records.answers import answered
from calibfeed_server.pipeline.records.columns import Columns, decoded, is_blank
from calibfeed_server.pipeline.records.forms.base import Found, Survey
from calibfeed_server.pipeline.records.forms.companions import add_logged_settings, whole_chat
from calibfeed_server.sources.vocabulary import CHATS


def read(columns: Columns, survey: Survey) -> Found | None:
    for key in columns.all_filled(CHATS):
        if chats.may_be_chat(columns.record[key]):
            return read_column(columns, key, survey)
    return None


def read_plain(record: Any) -> tuple[str, Chat] | None:
    """What `read` gives, for a record of nothing but plain turns that end in an answer."""
    if type(record) is dict and len(record) == 1:
        [(key, turns)] = record.items()
        if key in CHATS and (messages := chats.plain_messages(turns)):
            last = messages[-1]
            if last["role"] == "assistant" and not is_blank(last["content"]):
                return name_of(turns), Chat(messages)
    return None


def read_column(columns: Columns, key: Any, survey: Survey) -> Found:
    """The chat in one column, with its answer if another column holds that."""
    turns = decoded(columns.take(key))
    messages = answered(without_branches(chats.read_messages(turns)), columns)
    name, chat = as_chat(messages, columns, survey, name_of(turns))
    if isinstance(chat, Chat) and len(columns.record) > 1:
        add_logged_settings(chat, columns, survey)
    return name, chat


def name_of(turns: Any) -> str:
    first = turns[0] if isinstance(turns, list) and turns else None
    return "sharegpt" if isinstance(first, dict) and "from" in first else "messages"


def without_branches(messages: list[Message]) -> list[Message]:
    if messages and messages[-1].get("replies"):
        raise Unclear("the record is a tree of replies, and a row is one way through it")
    return messages


def as_chat(messages: list[Message], columns: Columns, survey: Survey, name: str) -> Found:
    """The whole chat of these messages, or the plain text that they only wrap."""
    plain = [message["content"] for message in messages if message["role"] == chats.PLAIN_TEXT]
    if not plain:
        return name, whole_chat(messages, columns, survey)
    if len(plain) < len(messages) or any(len(message) > 2 for message in messages):
        raise BadRecord(f"the role {chats.PLAIN_TEXT!r} is for plain text alone, not for a chat")
    return "text", "\n\n".join(plain)
