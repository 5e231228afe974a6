"""The prompts of a table's rows: each row's record, read again as a chat without its answer."""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.recipe import Recipe
from calibfeed_server.pipeline.items import (
    RESULT,
    Attachment,
    BadRecord,
    Chat,
    Document,
    Dropped,
    Ids,
    Message,
    Origin,
)
from calibfeed_server.pipeline.mapping import Mapper
from calibfeed_server.pipeline.plan import Input, make_plan
from calibfeed_server.pipeline.stages.base import Context
from calibfeed_server.pipeline.stages.rendering import Render
from calibfeed_server.pipeline.tokenizer.loaded import Tokenizer
from calibfeed_server.pipeline.tokenizer.templates import ChatTemplate
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.sources.records import Record
from calibfeed_server.store.table import Table

# Stands in where a tokenizer has no template, so that its records still become chats.
_BARE_TEMPLATE = "{% for message in messages %}{{ message.role }} {{ message.content }}{% endfor %}"


def require_prompts(recipe: Recipe, table: Table) -> None:
    """Raises unless each of the table's rows is one record, and holds only words."""
    if recipe.fit in ("pack", "pack_whole"):
        why = f"fit={recipe.fit!r} joins several records in a row. Prepare it with fit='truncate'"
    elif recipe.compat is not None:
        why = f"compat={recipe.compat!r} gives that tool's rows. Prepare it without compat"
    elif any(source.has_partners or source.join is not None for source in recipe.sources):
        why = "text_pair=, target= and join= give no chats. Prepare it without them"
    elif table.packed is not None:
        why = "it has images or audio, and only text is sent. Prepare a source without them"
    else:
        return
    raise InvalidRequest(f"This table cannot be used as prompts: {why}.")


def find_prompts(
    recipe: Recipe, inputs: Sequence[Input], tokenizer: Tokenizer, table: Table, settings: Settings
) -> Iterator[tuple[int, bytes]]:
    """Yields each row's number with its line of JSON. Sources are read no further than needed."""
    mapper = Mapper(make_plan(recipe, inputs, tokenizer.vocab_size, settings), tokenizer)
    for number, context in enumerate(mapper.contexts[: len(recipe.sources)]):
        wanted = defaultdict[tuple[int, int], list[int]](list)
        for row in np.flatnonzero(table.source == number).tolist():
            wanted[int(table.record_files[row][0]), int(table.record_indexes[row][0])].append(row)
        reader = _PromptReader(context)
        while wanted:
            if (record := next(inputs[number].stream.records, None)) is None:
                raise InvalidRequest(
                    f"{context.source.label} no longer has all the records of this table. Prepare "
                    "its recipe again."
                )
            for row in wanted.pop((record.file, record.index), ()):
                prompt = reader.prompt(record, table.input_ids[row])
                yield row, json.dumps(prompt, default=str, skipkeys=True).encode() + b"\n"


class _PromptReader(Render):
    """Reads a record as `prompt_only` does, and keeps the chat that the template is given."""

    def __init__(self, context: Context) -> None:
        source, template = context.source, context.template
        wrapped = source.as_chat or source.system_prompt is not None
        self._keeps_text_plain = not (wrapped or (source.prompt_only and template.exists))
        recipe = dataclasses.replace(context.recipe, loss_mask=None, on_bad_row="error")
        self._has_template = template.exists
        if not template.exists:
            recipe = dataclasses.replace(recipe, chat_template=_BARE_TEMPLATE)
            template = ChatTemplate(context.tokenizer, recipe, context.settings)
        source = dataclasses.replace(source, prompt_only=True)
        super().__init__(
            dataclasses.replace(context, recipe=recipe, source=source, template=template)
        )
        self._row: Ids = np.empty(0, np.int32)
        self._asked = Chat([])

    def prompt(self, record: Record, row: Ids) -> dict[str, Any]:
        """What `ReadPrompts` says of the record that gave this row."""
        self._row = row
        try:
            document = self.apply(record)
        except BadRecord as problem:
            return {"problem": f"{record.where}: {problem}"}
        if isinstance(document, Dropped):
            return {"problem": f"{record.where} has no turn before its answer"}
        content, chat = document.content, self._asked
        ids = (
            self.context.tokenizer.encode([content])[0] if isinstance(content, str) else content.ids
        )
        knows_developer = "developer" in self.context.template.source(chat)
        parts = {
            "messages": [_as_recorded(message, knows_developer) for message in chat.messages],
            "tools": chat.tools,
            "chat_template_kwargs": chat.template_kwargs,
        }
        given = {name: part for name, part in parts.items() if part}
        line = {"record": given, "tokens": len(ids)}
        return line if self._has_template else line | {"no_template": True}

    def text(self, origin: Origin, text: str) -> Document:
        """Of a plain text that was cut to `seq_len`, the prompt is the part that its row holds."""
        tokenizer = self.context.tokenizer
        if self._keeps_text_plain and len(self._row) == self.context.recipe.seq_len:
            held = self._row[len(tokenizer.prefix) : len(self._row) - len(tokenizer.suffix)]
            if len(tokenizer.encode([str(text)])[0]) > len(held):
                # A cut may fall inside a character.
                text = tokenizer.reference.decode(held.tolist()).strip("\ufffd")
        return super().text(origin, text)

    def templated(self, origin: Origin, chat: Chat, attached: tuple[Attachment, ...]) -> Document:
        self._asked = chat
        return super().templated(origin, chat, attached)


def _as_recorded(message: Message, knows_developer: bool) -> Message:
    """The message as a record would hold it, with a role that the model's template knows."""
    plain = {key: value for key, value in message.items() if key != RESULT}
    if plain["role"] == "developer" and not knows_developer:
        plain["role"] = "system"
    return plain | {"content": message.get(RESULT, message["content"])}
