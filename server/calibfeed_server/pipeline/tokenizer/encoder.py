"""Encodes many texts at once, with either engine."""

from collections.abc import Sequence

from calibfeed_server.pipeline.items import Ids
from calibfeed_server.pipeline.tokenizer.fast_engine import Mismatch, groups_of
from calibfeed_server.pipeline.tokenizer.loaded import Tokenizer


class TextEncoder:
    """Encodes one build's texts: with fastokens, until it has disagreed with transformers."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # All that one chunk can change for the next. Whoever maps chunks apart must pass it on.
        self.mismatched = False

    def encode_fast(self, texts: list[str]) -> Sequence[Ids | None]:
        """Each text's ids from fastokens, or None if transformers must encode it."""
        if texts and not self.mismatched and (fast := self._tokenizer.fast):
            try:
                return fast.encode(texts)
            except Mismatch:
                self.mismatched = True
        return [None] * len(texts)

    def encode_by_reference(self, texts: list[str]) -> list[Ids | None]:
        """Each text's ids from transformers, or None if it fails on that text.

        It gets a group at a time, since it takes many times their size in memory.
        """
        return [ids for group in groups_of(texts) for ids in self._encode_group(group)]

    def _encode_group(self, texts: Sequence[str]) -> list[Ids | None]:
        try:
            return list(self._tokenizer.encode(texts))
        except MemoryError:
            raise
        except Exception:  # `tokenizers` raises no narrower kind.
            if len(texts) == 1:
                return [None]
            return [result for text in texts for result in self._encode_group([text])]
