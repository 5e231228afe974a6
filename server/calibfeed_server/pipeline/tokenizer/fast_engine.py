"""Encoding with fastokens, for as long as it agrees with transformers."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from calibfeed_server.pipeline.items import Ids
from calibfeed_server.pipeline.tokenizer.agreement import Agreement, Encode, Verdict
from calibfeed_server.runtime.thread_pools import POOLS

PROBES = (
    "Hello, world! It's 2,048 o'clock; WE'LL see.",
    " leading, and  double   spaces  1  22 333 4444 3.14159 ",
    "tabs\t\tand\r\nlines\n\n\n  indented \n \n",
    "def f(x):\n        return {'a': x**2}  # ///...===>\n",
    "café cafe\u0301 ﬁ Å İı ſ ß ＡＢＣ ½ ² a\u00a0b\u2003c\u200bd\ufeff",
    "你好，世界。こんにちは 한국어 مرحبا नमस्ते ไทย Привет ١٢٣",
    "👩\u200d👩\u200d👧 🇫🇷 ❤\ufe0f 𝒳",
    "a" * 300 + " " * 70 + "-" * 130 + "0" * 50,
    " ",
)

# Texts are encoded and checked in groups of about so many characters, however large a chunk is.
GROUP_CHARACTERS = 512 * 1024
# Of each group, both engines encode two texts up to this long, and this much of the longest.
_CHECKED_CHARACTERS = 4096


class Mismatch(Exception):
    """The engines gave different ids."""


class FastEngine:
    """One tokenizer in fastokens. `by_words` says that none of its tokens spans two words."""

    def __init__(self, engine: Any, reference: Encode, *, by_words: bool = False) -> None:
        self._engine = engine
        self.agreement = Agreement(self._encode_flat, reference, by_words=by_words)

    def encode(self, texts: Sequence[str]) -> Sequence[Ids | None]:
        """Each text's ids, or None if transformers must encode it.

        Raises Mismatch if the two disagree on the texts that are checked.
        """
        return [ids for group in groups_of(texts) for ids in self._encode_group(group)]

    def _encode_group(self, texts: Sequence[str]) -> Sequence[Ids | None]:
        # Encoding comes first, since it leaves each text's UTF-8 with it for the search to use.
        rows = self.agreement.rows(texts)
        if not (doubtful := self.agreement.doubtful_characters(texts)):
            return self._checked(texts, rows)
        if Verdict.DIFFERENT in doubtful.values():
            return [None] * len(texts)
        refused = [any(character in text for character in doubtful) for text in texts]
        taken = [text for text, no in zip(texts, refused, strict=True) if not no]
        others = iter(self._checked(taken, self.agreement.rows(taken)))
        return [None if no else next(others) for no in refused]

    def _checked(self, texts: Sequence[str], rows: list[Ids] | None) -> Sequence[Ids | None]:
        if not texts or rows is None:
            return [None] * len(texts)
        short = [index for index, text in enumerate(texts) if len(text) <= _CHECKED_CHARACTERS]
        checked = {texts[index]: rows[index] for index in (*short[:1], *short[-1:])}
        if (end := max(texts, key=len)[-_CHECKED_CHARACTERS:]) not in checked:
            if (of_end := self.agreement.rows([end])) is None:
                raise Mismatch
            checked[end] = of_end[0]
        if not self.agreement.confirms(list(checked), list(checked.values())):
            raise Mismatch
        return rows

    def _encode_flat(self, texts: Sequence[str]) -> tuple[Ids, list[int]] | None:
        with _ignoring_refusal():
            if POOLS.resting and len(texts) > 1:  # Any two texts would wake the engine's threads.
                each = [self._engine.encode_batch_flat([text])[0] for text in texts]
                ends = itertools.accumulate((len(own) // 4 for own in each), initial=0)
                return np.frombuffer(b"".join(each), "<i4"), list(ends)
            ids, bounds = self._engine.encode_batch_flat(list(texts)) if texts else (b"", b"")
            return np.frombuffer(ids, "<i4"), np.frombuffer(bounds, "<u8").tolist()
        return None


def groups_of(texts: Sequence[str]) -> Iterator[Sequence[str]]:
    """The texts in order. A group ends with the text that takes it to `GROUP_CHARACTERS`."""
    start = size = 0
    for stop, text in enumerate(texts, 1):
        if (size := size + len(text)) >= GROUP_CHARACTERS or stop == len(texts):
            yield texts[start:stop]
            start, size = stop, 0


def load_fast_engine(
    definition: str, reference: Encode, *, by_words: bool = False
) -> FastEngine | None:
    """Loads a tokenizer into fastokens. None if that fails, or a probe comes out differently."""
    # Loading leaves many small holes in its thread's heap, which slow every later malloc there.
    with ThreadPoolExecutor(1) as apart:
        loading = apart.submit(_load, definition)
    with _ignoring_refusal():
        engine = loading.result()
        fast = FastEngine(engine, reference, by_words=by_words)
        added = [token["content"] for token in engine.added_tokens()]
        return fast if fast.agreement.holds_on(probe_texts(added)) else None
    return None


def _load(definition: str) -> Any:
    import fastokens

    return fastokens.Tokenizer.from_json_str(definition)


def probe_texts(added: list[str]) -> list[str]:
    """The probes, and texts around the first and the last of a tokenizer's added tokens."""
    some = added[:40] + added[40:][-40:]
    return [*PROBES, *(f"{token}a {token} b\n{token}{token}\n c" for token in some)]


@contextlib.contextmanager
def _ignoring_refusal() -> Iterator[None]:
    """Suppresses any error of fastokens, also a Rust panic, whose class cannot be imported."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
