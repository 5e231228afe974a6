"""A recipe's chat template: rendered by transformers, in its sandbox, on a fixed date."""

import contextlib
import functools
import inspect
from dataclasses import replace
from datetime import datetime
from typing import Any

import jinja2
from jinja2.exceptions import SecurityError

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.recipe import Recipe
from calibfeed_server.pipeline.items import BadRecord, Chat, Message, Span
from calibfeed_server.pipeline.tokenizer import omissions, probes
from calibfeed_server.pipeline.tokenizer.dialects import Dialect, with_json_arguments
from calibfeed_server.pipeline.tokenizer.loaded import Tokenizer
from calibfeed_server.pipeline.tokenizer.plain_chats import PlainRenderer, plain_renderer
from calibfeed_server.pipeline.tokenizer.render_limit import RenderLimit
from calibfeed_server.runtime.settings import Settings

DATE = datetime(2025, 1, 1)

_DIRECTIVES = [*"aAbBcCdDeFGhHIjmMpRSTuUVwWxXyYzZf", "-d", "-m", "-H", "-I", "-j"]

# transformers passes no functions to a template, so a macro hides its `strftime_now`. The final
# newline is trimmed, and leaves the template's first line at the start of a line.
_FIXED_DATE = (
    "{% macro strftime_now(format) %}{% for part in format.split('%%') %}{{ part"
    + "".join(f"|replace('%{code}', '{DATE.strftime('%' + code)}')" for code in _DIRECTIVES)
    + " }}{{ '' if loop.last else '%' }}{% endfor %}{% endmacro %}\n"
)


class ChatTemplate:
    """Renders canonical chats with the recipe's template, or else with the tokenizer's own."""

    def __init__(self, tokenizer: Tokenizer, recipe: Recipe, settings: Settings) -> None:
        self.tokenizer = tokenizer
        self._given = recipe.chat_template
        self._limit = RenderLimit(settings, _name(recipe))
        self._options = dict(recipe.template_kwargs or {})
        self.exists = bool(self._given or tokenizer.reference.chat_template)
        self.overhead = functools.cache(self._overhead)
        self._dialect = functools.cache(self._new_dialect)
        self._plain = functools.cache(
            functools.partial(
                self._limit.run, plain_renderer, tokenizer.reference, options=self._options
            )
        )
        # The names that steer transformers itself, and so are no variables of the template.
        arguments = {*inspect.signature(tokenizer.reference.apply_chat_template).parameters}
        self._reserved = arguments - {"tools", "documents"} | {"self", "messages", "conversations"}
        self._check_recipe()

    def _check_recipe(self) -> None:
        if clashes := sorted(self._reserved & self._options.keys()):
            raise InvalidRequest(
                f"template_kwargs cannot set {clashes[0]!r}: it takes the template's own "
                "variables, such as enable_thinking."
            )
        own = self.tokenizer.reference.chat_template
        names = own if isinstance(own, dict) else {}
        given = self._given
        if given is not None and given not in names and "{{" not in given and "{%" not in given:
            raise InvalidRequest(
                f"chat_template={given!r:.80} is not a template. Pass its Jinja text"
                + (f", or one of the tokenizer's names: {', '.join(names)}." if names else ".")
            )

    def source(self, chat: Chat) -> str:
        """The Jinja text that renders this chat. A tokenizer may have another for tools."""
        return self._source_for(chat.tools) if chat.tools else self._usual_source

    @functools.cached_property
    def _usual_source(self) -> str:
        return self._source_for(self._options.get("tools"))

    def _source_for(self, tools: Any) -> str:
        try:
            return _dated(self.tokenizer.reference.get_chat_template(self._given, tools))
        except ValueError as error:
            raise InvalidRequest(str(error)) from None

    def render(self, chat: Chat, *, prompt: bool = False) -> str:
        """The chat's text. With `prompt` it ends with the header of the assistant's next turn."""
        if plain := self._plain_way(chat):
            text = self._limit.run(plain.render, self._translated(chat), prompt)
            if text is not None:
                return text
        return str(self.apply(chat, tokenize=False, add_generation_prompt=prompt))

    def render_tagged(self, chat: Chat) -> tuple[str, list[Span]] | None:
        """The text of a plain chat, and the spans of its generation tags. None for other chats."""
        plain = self._plain_way(chat)
        return self._limit.run(plain.render_tagged, self._translated(chat)) if plain else None

    def _plain_way(self, chat: Chat) -> PlainRenderer | None:
        return None if chat.tools or chat.template_kwargs else self._plain(self.source(chat))

    def _translated(self, chat: Chat) -> list[Message]:
        has_processor = self.tokenizer.processor is not None
        dialect = self._dialect(self.source(chat))
        return dialect.translate(chat.messages, has_processor=has_processor)

    def apply(self, chat: Chat, **arguments: Any) -> Any:
        """Calls `apply_chat_template` with the chat in the spelling that this template reads."""
        source, messages = self.source(chat), self._translated(chat)
        if chat.tools:
            arguments["tools"] = chat.tools
        if not chat.template_kwargs:
            return self._apply(source, messages, self._options | arguments)
        options = self._checked(chat.template_kwargs) | self._options | arguments
        try:
            return self._apply(source, messages, options)
        except InvalidRequest as error:
            self.apply(replace(chat, template_kwargs=None), **arguments)
            # The template works without the record's options, so the fault is the record's.
            raise BadRecord(f"its chat_template_kwargs make the template fail. {error}") from None

    def _checked(self, options: dict[str, Any]) -> dict[str, Any]:
        """A record's own options. Unlike a recipe's, they may not replace tools or tokens."""
        barred = {*self._reserved, "tools", *self.tokenizer.reference.SPECIAL_TOKENS_ATTRIBUTES}
        if clashes := sorted(barred & options.keys()):
            raise BadRecord(
                f"its chat_template_kwargs cannot set {clashes[0]!r}: they take the template's own "
                "variables, such as enable_thinking"
            )
        return options

    def _new_dialect(self, source: str) -> Dialect:
        def render(messages: list[Message], tools: Any) -> str:
            options = self._options | {"tokenize": False} | ({"tools": tools} if tools else {})
            return str(self._apply(source, messages, options))

        return Dialect(source, render)

    def _apply(self, source: str, messages: list[Message], options: dict[str, Any]) -> Any:
        """Gives the calls' arguments as objects, and as JSON text if the template refuses those."""
        try:
            return self._apply_once(source, messages, options)
        except BadRecord as refusal:
            if any("tool_calls" in message for message in messages):
                with contextlib.suppress(BadRecord, TypeError, ValueError):
                    return self._apply_once(source, [*map(with_json_arguments, messages)], options)
            raise refusal from None

    def _apply_once(self, source: str, messages: list[Message], options: dict[str, Any]) -> Any:
        return self._limit.run(self._call_transformers, source, messages, options)

    def _call_transformers(
        self, source: str, messages: list[Message], options: dict[str, Any]
    ) -> Any:
        try:
            return self.tokenizer.reference.apply_chat_template(
                messages, chat_template=source, **options
            )
        except (jinja2.TemplateSyntaxError, SecurityError) as error:
            raise InvalidRequest(
                f"The chat template is not valid: {error!s:.300}. Pass another as chat_template=."
            ) from None
        except MemoryError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BadRecord(f"the chat template refuses this chat: {error!s:.300}") from None

    def omitted(self, chat: Chat, text: str) -> tuple[str, ...]:
        """The parts of the chat that `text`, its rendering, leaves out."""
        found = omissions.omitted_parts(chat, text, self.render)
        if not self._dialect(self.source(chat)).content_shape:
            found.add("content")
        return tuple(sorted(found, key=omissions.PARTS.index)) if found else ()

    def _overhead(self, system: str | None) -> tuple[int, int]:
        """How many tokens the template puts before the first turn, and around each turn."""
        turns = [probes.turn(role, probes.PROBE) for role in ("user", "assistant")]
        opening = [] if system is None else [probes.turn("system", system)]
        try:
            before, *rest = self.render(Chat(opening + turns)).split(probes.PROBE)
            preamble, markup = self.tokenizer.encode([before, "".join(rest)])
        except Exception:  # This only feeds a finding. A real chat's fault is raised for that chat.
            return 0, 0
        return len(preamble), len(markup) // 2


def _name(recipe: Recipe) -> str:
    if recipe.chat_template is not None:
        return "The template given as chat_template="
    return f"The chat template of {getattr(recipe.tokenizer, 'label', recipe.tokenizer)!r}"


@functools.lru_cache(maxsize=16)
def _dated(source: str) -> str:
    """The template with `DATE` in place of today."""
    return _FIXED_DATE + source if "strftime_now" in source else source
