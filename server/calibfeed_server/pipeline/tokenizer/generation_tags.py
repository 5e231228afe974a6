"""Masks from templates that mark the assistant's tokens themselves, with {% generation %} tags."""

import functools
import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from calibfeed_server.pipeline.items import BadRecord, Chat, Span, Tokens
from calibfeed_server.pipeline.tokenizer.masks import AssistantFinder
from calibfeed_server.pipeline.tokenizer.offsets import Offsets
from calibfeed_server.pipeline.tokenizer.templates import ChatTemplate

_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")


def has_tags(template: ChatTemplate, chat: Chat) -> bool:
    """Whether the template that renders this chat has generation tags."""
    return _is_tagged(template.source(chat))


@functools.lru_cache(maxsize=16)
def _is_tagged(source: str) -> bool:
    return bool(_TAG.search(source))


class TaggedSpans(list[Span]):
    """The characters that a chat's tags select, and a way to transformers' own mask for them."""

    def __init__(self, spans: list[Span], ask_transformers: Callable[[], Tokens]) -> None:
        super().__init__(spans)
        self.ask_transformers = ask_transformers

    def are_clear_in(self, offsets: Offsets) -> bool:
        """Whether every release of transformers selects just the tokens that overlap the spans.

        They differ where spans are empty or out of order, where no token covers a span's first
        character, and where its last is not covered by exactly one.
        """
        starts, ends = offsets
        done = 0
        for start, end in self:
            first, last = ends.searchsorted((start, end - 1), "right")
            if not (done <= start < end and 0 < last < len(ends) and starts[first] <= start):
                return False
            if starts.searchsorted(end) != last + 1:
                return False
            done = end
        return True


def tagged_text(finder: AssistantFinder, chat: Chat) -> tuple[str, TaggedSpans] | None:
    """A plain chat's text and spans, from one rendering. None if it needs `tagged_tokens`."""
    template = finder.template
    if any("weight" in message for message in chat.messages):
        return None
    if not (found := template.render_tagged(chat)) or not found[1]:
        return None
    text, spans = found
    return text, TaggedSpans(spans, functools.partial(tagged_tokens, finder, chat, text))


def tagged_tokens(finder: AssistantFinder, chat: Chat, text: str) -> Tokens:
    """The ids and the mask that transformers gives, without the turns whose weight is 0."""
    template = finder.template
    encoded = template.apply(chat, return_dict=True, return_assistant_tokens_mask=True)
    mask = np.array(encoded["assistant_masks"], np.uint8)
    if any(m.get("weight") == 0 and m["role"] == "assistant" for m in chat.messages):
        mask &= template.tokenizer.encode_with_mask(text, _learned_ranges(finder, chat, text))[1]
    if not mask.any():
        raise BadRecord("the chat template's generation tags select no token of this chat")
    return Tokens(np.array(encoded["input_ids"], np.int32), mask)


def _learned_ranges(finder: AssistantFinder, chat: Chat, text: str) -> list[Span]:
    """The turns that are to be learned, each widened to all that tags may select around it.

    Tags do not say whose turn they hold. So the text is cut after each of the assistant's turns and
    the white space that follows it, and the pieces that end in a learned turn are kept.
    """
    learned = finder.spans(chat, text)
    every = finder.spans(replace(chat, messages=[m | {"weight": 1} for m in chat.messages]), text)
    cuts = [len(text) - len(text[end:].lstrip()) for _, end in every[:-1]]
    pieces = zip([0, *cuts], [*cuts, len(text)], strict=True)
    return [piece for piece, span in zip(pieces, every, strict=True) if span in learned]
