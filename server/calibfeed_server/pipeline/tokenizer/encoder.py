"""Encodes many texts at once, with the fastest engine that can be trusted."""

from collections.abc import Sequence

from calibfeed_server.pipeline.items import Ids
from calibfeed_server.pipeline.tokenizer.fast_engine import Mismatch
from calibfeed_server.pipeline.tokenizer.loaded import Tokenizer


class TextEncoder:
    """Encodes one build's texts: with fastokens, until it has disagreed with transformers."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # All that one chunk can change for the next. Whoever maps chunks apart must pass it on.
        self.mismatched = False

    def encode(self, texts: list[str]) -> list[tuple[Ids | Exception, str]]:
        """Each text's ids or the tokenizer's error, with the name of the engine."""
        rows = self._encode_fast(texts)
        rest = [text for text, row in zip(texts, rows, strict=True) if row is None]
        slow = iter(self._encode_by_reference(rest) if rest else ())
        return [(next(slow), "transformers") if row is None else (row, "fastokens") for row in rows]

    def _encode_fast(self, texts: list[str]) -> Sequence[Ids | None]:
        if texts and not self.mismatched and (fast := self._tokenizer.fast):
            try:
                return fast.encode(texts)
            except Mismatch:
                self.mismatched = True
        return [None] * len(texts)

    def _encode_by_reference(self, texts: list[str]) -> list[Ids | Exception]:
        try:
            return list(self._tokenizer.encode(texts))
        except MemoryError:
            raise
        except Exception as error:  # `tokenizers` raises no narrower kind.
            if len(texts) == 1:
                return [error]
            return [result for text in texts for result in self._encode_by_reference([text])]
