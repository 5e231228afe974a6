"""A short way to render chats that hold nothing but roles and words.

`apply_chat_template` copies a chat twice to clear it of objects and nulls, which takes longer than
most templates do. A plain chat has none, so it goes straight to the template that transformers has
compiled, in the same sandbox. The way is taken only if it gives transformers' text for the probes.
"""

from typing import Any

from jinja2.runtime import LoopContext

from calibfeed_server.pipeline.items import Message, Span
from calibfeed_server.pipeline.tokenizer.probes import PROBE, turn

_PROBES = ([turn("user", PROBE)], [turn("user", " é\n"), turn("assistant", PROBE), turn("user")])
_SCALARS = (str, int, float, bool, type(None))
_MOST_VERDICTS = 1024
_LOOP_COUNTS = frozenset({"first", "last", "index", "index0", "length"})
_DICT_ATTRIBUTES = frozenset(dir(dict))


class PlainRenderer:
    """One template with its variables. A method gives None where transformers must be asked."""

    def __init__(self, source: str, variables: dict[str, Any]) -> None:
        from transformers.utils import chat_template_utils

        self._utils: Any = chat_template_utils
        self._template = self._utils._compile_jinja_template(source)
        self._template.globals = dict(self._template.globals)  # A ChainMap is slow to copy.
        _remember_verdicts(self._template.environment)
        _shorten_look_ups(self._template.environment)
        self._variables = {"tools": None, "documents": None, **variables}

    def render(self, messages: list[Message], prompt: bool) -> str | None:
        if _are_plain(messages):
            with _LeftToTransformers():
                return str(
                    self._template.render(
                        self._variables, messages=messages, add_generation_prompt=prompt
                    )
                )
        return None

    def render_tagged(self, messages: list[Message]) -> tuple[str, list[Span]] | None:
        """The text, and the spans of its {% generation %} tags."""
        if _are_plain(messages):
            with _LeftToTransformers():
                text, spans = self._utils._render_with_assistant_indices(
                    self._template, messages, add_generation_prompt=False, **self._variables
                )
                return text, spans
        return None


def plain_renderer(reference: Any, source: str, options: dict[str, Any]) -> PlainRenderer | None:
    """The renderer of a tokenizer's template, unless transformers might give another text."""
    from transformers import PreTrainedTokenizerBase

    if type(reference).apply_chat_template is not PreTrainedTokenizerBase.apply_chat_template:
        return None
    variables = reference.special_tokens_map | options
    if {"tools", "documents"} & options.keys() or any(
        type(value) not in _SCALARS for value in variables.values()
    ):
        return None
    with _LeftToTransformers():
        renderer = PlainRenderer(source, variables)
        for messages, prompt in zip(_PROBES, (True, False), strict=True):
            expected = reference.apply_chat_template(
                messages,
                chat_template=source,
                tokenize=False,
                add_generation_prompt=prompt,
                **options,
            )
            if renderer.render(messages, prompt) != expected:
                return None
        return renderer
    return None


def _are_plain(messages: list[Message]) -> bool:
    for message in messages:
        if len(message) != 2 or not type(message["role"]) is type(message["content"]) is str:
            return False
    return bool(messages)


def _remember_verdicts(sandbox: Any) -> None:
    """Has the sandbox judge each attribute of each type once. It goes by nothing else."""
    verdicts: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(owner: Any, name: str, value: Any) -> bool:
        if (verdict := verdicts.get((type(owner), name))) is None:
            verdict = bool(type(sandbox).is_safe_attribute(sandbox, owner, name, value))
            if len(verdicts) < _MOST_VERDICTS:
                verdicts[type(owner), name] = verdict
        return verdict

    sandbox.is_safe_attribute = is_safe_attribute


def _shorten_look_ups(sandbox: Any) -> None:
    """Answers `message.role`, `loop.first` and their like as the sandbox does, in fewer steps."""

    def look_up(owner: Any, name: str) -> Any:
        if type(owner) is dict and name in owner and name not in _DICT_ATTRIBUTES:
            return owner[name]
        if type(owner) is LoopContext and name in _LOOP_COUNTS:
            return getattr(owner, name)
        return type(sandbox).getattr(sandbox, owner, name)

    sandbox.getattr = look_up


class _LeftToTransformers:
    """Suppresses any failure of a template. transformers then meets it too, and it is explained."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return isinstance(error, Exception) and not isinstance(error, MemoryError)
