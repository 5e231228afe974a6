"""Which characters of a text each token covers, worked out from how the tokens are spelled.

fastokens gives only ids. Where a tokenizer neither adds nor changes a character, its tokens spell
the text in turn, and the offsets that transformers would give are a running sum.
"""

import json
import re
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calibfeed_server.pipeline.items import Ids, Mask, Span

# A byte-level vocabulary writes these bytes as themselves, and the others from U+0100 on.
_PRINTED = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_ALPHABET = {*map(chr, _PRINTED), *map(chr, range(0x100, 0x200 - len(_PRINTED)))}
# Its letters for the bytes 0x80 to 0xBF, which continue a character in UTF-8.
_CONTINUING = re.compile("[\xa1-\xac\xae-\xbf\u0122-\u0143]")
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_LEADING_SPACE = re.compile(r"[\sĠ]*")

_NOT_LEARNED = -1
_UNCOUNTABLE = 1 << 30  # A length that no text has, for a token that does not spell its text.


class Offsets(NamedTuple):
    """Where each token starts and ends, in characters. The bytes of a character all cover it."""

    starts: NDArray[np.int64]
    ends: NDArray[np.int64]

    def mask(self, spans: list[Span]) -> Mask:
        """Selects the tokens that have a character in one of the spans."""
        mask = np.zeros(len(self.ends), np.uint8)
        for start, end in spans:
            mask[self.ends.searchsorted(start, "right") : self.starts.searchsorted(end)] = 1
        return mask


class Spellings:
    """The lengths of one tokenizer's tokens. Each is looked up when it is first met."""

    def __init__(self, backend: Any, vocab_size: int) -> None:
        self._backend = backend
        normalizers = list(_steps(backend.normalizer))
        splitters = list(_steps(backend.pre_tokenizer))
        model = backend.model
        self.keeps_characters = (
            all(map(_keeps_characters, normalizers + splitters))
            and type(model).__name__ == "BPE"
            and not (model.continuing_subword_prefix or model.end_of_word_suffix)
        )
        self._composes = any(step["type"] == "NFC" for step in normalizers)
        self._byte_level = any(step["type"] == "ByteLevel" for step in splitters)
        self._trims = any(step.get("trim_offsets") for step in _steps(backend.post_processor))
        self._unknown = getattr(model, "unk_token", None)
        self._byte_fallback = getattr(model, "byte_fallback", False)
        self._added = backend.get_added_tokens_decoder()
        # For each token: the characters that begin in it; and how far before the end of the last
        # of them its offsets start and end.
        self._table = np.full((3, vocab_size), _NOT_LEARNED, np.int32)

    def offsets(self, text: str, ids: Ids) -> Offsets | None:
        """The offsets of the text's tokens, or None if only transformers can tell."""
        if not len(ids) or (self._trims and text[0].isspace()):  # A first space has its own rule.
            return None
        if self._composes and not unicodedata.is_normalized("NFC", text):
            return None
        lengths, to_start, to_end = self._table
        if (own := lengths.take(ids)).min() == _NOT_LEARNED:
            fresh = list(set(ids[own == _NOT_LEARNED].tolist()))
            self._table[:, fresh] = np.array([*map(self._measure, fresh)]).T
            own = lengths.take(ids)
        ends = own.cumsum(dtype=np.int64)
        if ends[-1] != len(text):  # Something was dropped, such as the space beside an added token.
            return None
        return Offsets(ends - to_start.take(ids), ends - to_end.take(ids) if self._trims else ends)

    def _measure(self, index: int) -> tuple[int, int, int]:
        token = self._backend.id_to_token(index)
        length, continues = len(token), False
        if token == self._unknown:
            return _UNCOUNTABLE, 0, 0
        if index in self._added:
            if self._byte_level and not token.isascii() and _ALPHABET.issuperset(token):
                return _UNCOUNTABLE, 0, 0  # It may stand for these letters, or for their bytes.
        elif self._byte_level:
            if not token.isascii():
                length -= len(_CONTINUING.findall(token))
                continues = bool(_CONTINUING.match(token))
        elif self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(token)):
            continues = 0x80 <= int(byte[1], 16) < 0xC0
            length = int(not continues)
        if not self._trims:
            return length, length + continues, 0
        leading, trailing = (len(_spaces_before(each)) for each in (token, token[::-1]))
        return length, length + continues - leading, trailing * (leading < len(token))


def _spaces_before(token: str) -> str:
    found = _LEADING_SPACE.match(token)
    return found[0] if found else ""


def _steps(part: Any) -> Iterator[dict[str, Any]]:
    """The settings of each step in a part of a tokenizer, such as its normalizer."""
    if part is None:
        return
    settings = part if isinstance(part, dict) else json.loads(part.__getstate__())
    if settings["type"] != "Sequence":
        yield settings
    for key in ("normalizers", "pretokenizers", "processors"):
        for step in settings.get(key, ()):
            yield from _steps(step)


def _keeps_characters(step: dict[str, Any]) -> bool:
    """Whether the step gives one character for each, or at worst drops some."""
    if step["type"] == "Replace":
        return len(step["pattern"].get("String", "")) == len(step["content"]) == 1
    if step["type"] == "ByteLevel":
        return step.get("add_prefix_space") is False
    return step["type"] in ("NFC", "Split", "Digits")
