"""A row's ids as text, from the copy of the tokenizer that is kept with each table."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tokenizers
import zstandard

from calibfeed.contract.errors import NotFound
from calibfeed_server.store.manifest import TOKENIZER_FILE as TOKENIZER_FILE

# A byte-level vocabulary spells a visible byte as itself, and the others from U+0100 on.
_HIDDEN_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_BYTES = dict(enumerate(_HIDDEN_BYTES, 0x100))


@dataclass(frozen=True)
class Piece:
    text: str
    special: bool  # The piece is one special token.
    selected: bool  # The loss mask selects the piece.


class Decoder:
    """Decodes a table's ids. It needs only `tokenizers`, so the server process can use it."""

    def __init__(self, folder: Path) -> None:
        try:
            definition = zstandard.decompress((folder / TOKENIZER_FILE).read_bytes())
        except FileNotFoundError:
            raise NotFound(
                "This table's tokenizer is written in Python, so the server cannot decode its "
                "rows. Decode their input_ids with the tokenizer itself."
            ) from None
        self._tokenizer = tokenizers.Tokenizer.from_str(definition.decode())
        added = self._tokenizer.get_added_tokens_decoder()
        self._special = {index for index, token in added.items() if token.special}

    def text(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False))

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def token(self, id: int) -> str:
        """One token's text, in which a byte that is only a part of a character is like <0xE4>."""
        text = self._continued(self.encode("a"), [id])
        if text and "\ufffd" not in text:
            return text
        spelling = str(self._tokenizer.id_to_token(id) or "")
        try:
            data = spelling.translate(_TO_BYTES).encode("latin-1")
        except UnicodeEncodeError:  # The vocabulary is not of bytes.
            return spelling
        text = data.decode(errors="surrogateescape")
        return re.sub("[\udc80-\udcff]", lambda byte: f"<0x{ord(byte[0]) & 0xFF:X}>", text)

    def vocabulary(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab())

    def is_special(self, token: int) -> bool:
        return token in self._special

    def added_first(self) -> int | None:
        """The token that the tokenizer puts before every text, if it does."""
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        encoding = self._tokenizer.encode("a")
        return int(encoding.ids[0]) if encoding.special_tokens_mask[:1] == [1] else None

    def pieces(self, ids: Sequence[int], mask: Sequence[int] | None = None) -> list[Piece]:
        """Runs of text, split at each special token and wherever the mask changes."""
        ids = [int(token) for token in ids]

        def kind(at: int) -> tuple[int, bool]:
            return at if ids[at] in self._special else -1, mask is not None and bool(mask[at])

        pieces = []
        before: list[int] = []
        for (special, selected), places in itertools.groupby(range(len(ids)), kind):
            run = [ids[at] for at in places]
            pieces.append(Piece(self._continued(before, run), special >= 0, selected))
            before = run[-4:]
        return pieces

    def _continued(self, before: list[int], run: list[int]) -> str:
        """The text of `run` where it follows `before`. Decoded alone, it may lose a space."""
        known, whole = self.text(before), self.text(before + run)
        return whole[len(known) :] if whole.startswith(known) else self.text(run)
