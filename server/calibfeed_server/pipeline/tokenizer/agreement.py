"""Compares fastokens with transformers, and remembers the characters and words that were compared.

What is remembered only saves work. Each answer is the one that a new process would give.
"""

import itertools
import re
import sys
from collections.abc import Callable, Sequence
from enum import IntEnum

import numpy as np

from calibfeed_server.pipeline.items import Ids

Encode = Callable[[Sequence[str]], list[Ids]]
# Gives the ids of all texts in one array and the bounds of each, or None if it refuses a text.
EncodeFlat = Callable[[Sequence[str]], tuple[Ids, list[int]] | None]

_ASCII = 128
# A word reaches up to the next space that follows anything but white space.
words_of = re.compile(r"\s*\S+(?:[^\S ]\s*\S*)*|\s+").findall
# These keep the remembered words under 15 MB.
MOST_WORDS = 1 << 16
_LONGEST_WORD = 32
_JOINED_WORDS = 128


class Verdict(IntEnum):
    """What fastokens makes of a character."""

    UNTRIED = 0
    SAME = 1
    REFUSED = 2
    DIFFERENT = 3


class Agreement:
    """The checks of one tokenizer. `by_words` says that none of its tokens spans two words."""

    def __init__(self, fast: EncodeFlat, reference: Encode, *, by_words: bool) -> None:
        self._fast = fast
        self._reference = reference
        self._by_words = by_words
        self._words: set[str] = set()
        self._verdicts = np.zeros(sys.maxunicode + 1, np.uint8)
        self._try_characters(range(_ASCII))
        self._doubtful_ascii = np.flatnonzero(self._verdicts[:_ASCII] != Verdict.SAME).tolist()

    def doubtful_characters(self, texts: Sequence[str]) -> dict[str, Verdict]:
        """The texts' characters on which the engines part. Their Unicode tables may differ."""
        data = b"".join([text.encode() for text in texts])
        found = [code for code in self._doubtful_ascii if code in data]
        if not data.isascii():
            cells = np.frombuffer(data, np.uint8)
            rest = cells[cells >= _ASCII].tobytes().decode()
            codes = np.frombuffer(rest.encode("utf-32-le"), np.uint32)
            rare = sorted(set(codes[self._verdicts.take(codes) != Verdict.SAME.value].tolist()))
            self._try_characters([code for code in rare if self._verdicts[code] == Verdict.UNTRIED])
            found += [code for code in rare if self._verdicts[code] != Verdict.SAME]
        return {chr(code): Verdict(self._verdicts[code]) for code in found}

    def _try_characters(self, codes: Sequence[int]) -> None:
        """Gives each character its verdict, halving the list until the doubtful stand alone."""
        if not codes:
            return
        trials = [f"a{c}b {c}{c}A1{c}2.{c}'s  {c}\n" for c in map(chr, codes)]
        if (rows := self.rows(trials)) is not None and self._is_reference(trials, rows):
            self._verdicts[codes] = Verdict.SAME
        elif len(codes) == 1:
            self._verdicts[codes] = Verdict.REFUSED if rows is None else Verdict.DIFFERENT
        else:
            self._try_characters(codes[: len(codes) // 2])
            self._try_characters(codes[len(codes) // 2 :])

    def rows(self, texts: Sequence[str]) -> list[Ids] | None:
        """Each text's ids from fastokens, unchecked, as views of one array."""
        if (encoded := self._fast(texts)) is None:
            return None
        ids, bounds = encoded
        return [ids[start:end] for start, end in itertools.pairwise(bounds)]

    def holds_on(self, texts: Sequence[str]) -> bool:
        """Whether the engines give the same ids for these texts, each encoded whole."""
        rows = self.rows(texts)
        return rows is not None and self._is_reference(texts, rows)

    def confirms(self, texts: Sequence[str], rows: list[Ids]) -> bool:
        """Whether `rows` are the ids that transformers gives for the texts."""
        if self._by_words and self._is_wordwise(texts, rows):
            return True
        return self._is_reference(texts, rows)

    def _is_wordwise(self, texts: Sequence[str], rows: list[Ids]) -> bool:
        """Whether the rows are their words' ids in turn, and the engines agree on each word.

        transformers is the slow one, and this way it sees only the words that are new.
        """
        words = [words_of(text) for text in texts]
        for own, row in zip(words, rows, strict=True):
            if (apart := self._fast(own)) is None or not np.array_equal(apart[0], row):
                return False
        fresh = set().union(*words) - self._words
        if fresh and not self._holds_on_words(fresh):
            return False
        if len(self._words) + len(fresh) > MOST_WORDS:
            self._words.clear()
        self._words.update(word for word in fresh if len(word) <= _LONGEST_WORD)
        return True

    def _holds_on_words(self, words: set[str]) -> bool:
        """Whether transformers gives each word the ids that fastokens gives it alone."""
        # A few long texts are far quicker than many words. A text's first and last may not join.
        ends = [word for word in words if word[0] != " " or word[-1].isspace()]
        inner = list(words.difference(ends))
        groups = [inner[at : at + _JOINED_WORDS] for at in range(0, len(inner), _JOINED_WORDS)]
        groups += [[word] for word in ends]
        rows = [found[0] for found in map(self._fast, groups) if found]
        return len(rows) == len(groups) and self._is_reference([*map("".join, groups)], rows)

    def _is_reference(self, texts: Sequence[str], rows: list[Ids]) -> bool:
        try:
            return all(map(np.array_equal, rows, self._reference(texts)))
        except Exception:  # `tokenizers` raises no narrower kind for text that it cannot encode.
            return False
