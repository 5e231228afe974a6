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
# These keep the remembered words under 25 MB.
MOST_WORDS = 1 << 16
_LONGEST_WORD = 32
_MOST_ID_BYTES = 64
_JOINED_WORDS = 128
_JOINED_TRIALS = 16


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
        self._words: dict[str, bytes] = {}  # With the ids that both engines give each.
        self._verdicts = np.zeros(sys.maxunicode + 1, np.uint8)
        self._try_characters(range(_ASCII))
        self._doubtful_ascii = np.flatnonzero(self._verdicts[:_ASCII] != Verdict.SAME).tolist()

    def doubtful_characters(self, texts: Sequence[str]) -> dict[str, Verdict]:
        """The texts' characters on which the engines part. Their Unicode tables may differ."""
        data = b"".join([text.encode() for text in texts])
        found = [code for code in self._doubtful_ascii if code in data]
        if not data.isascii():
            cells = np.frombuffer(data, np.uint8)
            rest = cells.take(np.flatnonzero(cells >= _ASCII)).tobytes().decode()
            codes = np.frombuffer(rest.encode("utf-32-le"), np.uint32)
            codes = codes[self._verdicts.take(codes) != Verdict.SAME.value]
            rare = np.array(sorted(set(codes.tolist())), np.int64)
            self._try_characters(rare[self._verdicts[rare] == Verdict.UNTRIED.value].tolist())
            found += rare[self._verdicts[rare] != Verdict.SAME.value].tolist()
        return {chr(code): Verdict(self._verdicts[code]) for code in found}

    def _try_characters(self, codes: Sequence[int]) -> None:
        """Gives each character its verdict, halving the list until the doubtful stand alone."""
        if not codes:
            return
        # A trial ends in a line of its own, so that the next one changes nothing about it.
        trials = [f"a{c}b {c}{c}A1{c}2.{c}'s  {c}\nz\n" for c in map(chr, codes)]
        starts = range(0, len(trials), _JOINED_TRIALS)
        texts = ["".join(trials[start : start + _JOINED_TRIALS]) for start in starts]
        texts += [f"a  {c}\n" for c in map(chr, codes) if c.isspace()]  # A text's end may differ.
        if (rows := self.rows(texts)) is not None and self._is_reference(texts, rows):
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
        words, known = [words_of(text) for text in texts], self._words
        if (fresh := self._agreed_ids(set().union(*words).difference(known))) is None:
            return False
        known |= fresh
        joined = [b"".join(map(known.__getitem__, own)) for own in words]
        for word, ids in fresh.items():
            if len(word) > _LONGEST_WORD or len(ids) > _MOST_ID_BYTES:
                del known[word]
        if len(known) > MOST_WORDS:
            known.clear()
        return joined == [row.tobytes() for row in rows]

    def _agreed_ids(self, words: set[str]) -> dict[str, bytes] | None:
        """The ids that fastokens gives each word alone, or None if transformers gives others."""
        if not words:
            return {}
        # A few long texts are far quicker than many words. A text's first and last may not join.
        ends = [word for word in words if word[0] != " " or word[-1].isspace()]
        listed, inner = [*words.difference(ends), *ends], len(words) - len(ends)
        if (encoded := self._fast(listed)) is None:
            return None
        ids, bounds = encoded
        edges = [*range(0, inner, _JOINED_WORDS), *range(inner, len(listed) + 1)]
        texts = ["".join(listed[low:high]) for low, high in itertools.pairwise(edges)]
        rows = [ids[bounds[low] : bounds[high]] for low, high in itertools.pairwise(edges)]
        if not self._is_reference(texts, rows):
            return None
        data, size = ids.tobytes(), ids.itemsize
        own = [data[size * low : size * high] for low, high in itertools.pairwise(bounds)]
        return dict(zip(listed, own, strict=True))

    def _is_reference(self, texts: Sequence[str], rows: list[Ids]) -> bool:
        try:
            return all(map(np.array_equal, rows, self._reference(texts)))
        except Exception:  # `tokenizers` raises no narrower kind for text that it cannot encode.
            return False
