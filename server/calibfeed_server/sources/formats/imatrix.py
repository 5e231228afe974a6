"""A table as text for llama-imatrix, which tokenizes a file whole and cuts it into equal chunks."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from calibfeed.contract.errors import InvalidRequest
from calibfeed_server.sources.formats.writing import Export

if TYPE_CHECKING:
    from calibfeed_server.pipeline.tokenizer.decoding import Decoder


def write(export: Export) -> Iterator[bytes]:
    if (decoder := export.decoder()) is None:
        raise InvalidRequest(
            "This table's tokenizer is written in Python, so the server cannot decode its rows. "
            "Export JSON Lines, and decode input_ids with the tokenizer itself."
        )
    table, eos = export.table, export.manifest["model"].get("eos_token_id")
    rows = (table.input_ids[row].tolist() for row in range(table.num_rows))
    full = (table.input_ids.lengths == export.manifest["recipe"]["seq_len"]).all()
    aligned = full and table.input_ids.lengths[0] > 1 and decoder.is_special(eos)
    texts = _Aligner(decoder, eos).texts(rows) if aligned else _parted(rows, decoder)
    for group in export.groups():
        yield "".join(itertools.islice(texts, len(group))).encode()
    yield b"\n"  # llama.cpp drops one at the end of a file.


def _parted(rows: Iterator[list[int]], decoder: "Decoder") -> Iterator[str]:
    """Each row's text, after a blank line unless a special token parts it from the last."""
    apart = True
    for number, ids in enumerate(rows):
        apart = apart or decoder.is_special(ids[0])
        # llama.cpp puts the tokenizer's BOS before the file itself.
        own = ids[1:] if number == 0 and ids[0] == decoder.added_first() else ids
        # A cut through a character leaves bytes that no text can hold.
        yield ("" if apart else "\n\n") + decoder.text(own).strip("\ufffd")
        apart = decoder.is_special(ids[-1])


class _Aligner:
    """Gives each full row a text that has as many tokens again, also beside the next row's.

    A row whose end would merge with the next row, or that would get another length, ends in EOS.
    Like llama.cpp, this treats the text between two special tokens by itself.
    """

    def __init__(self, decoder: "Decoder", eos: int) -> None:
        self._decoder, self._eos = decoder, eos

    def texts(self, rows: Iterator[list[int]]) -> Iterator[str]:
        first = next(rows)
        if self._decoder.added_first() is not None:  # llama.cpp puts its own BOS there.
            first = first[1:]
        for ids, following in itertools.pairwise(itertools.chain([first], rows, [[self._eos]])):
            runs = self._runs(ids)
            if self._count(runs) != len(ids) or self._merge(runs[-1], self._runs(following)[0]):
                runs = self._closed(ids)
            yield "".join(runs)

    def _runs(self, ids: list[int]) -> list[str]:
        """The row's text, cut wherever special tokens begin or end."""
        runs = itertools.groupby(ids, self._decoder.is_special)
        return [self._decoder.text(list(run)).strip("\ufffd") for _, run in runs] or [""]

    def _count(self, runs: list[str]) -> int:
        return sum(len(self._decoder.encode(run)) for run in runs)

    def _merge(self, end: str, start: str) -> bool:
        encode = self._decoder.encode
        return not (end and start) or encode(end + start) != encode(end) + encode(start)

    def _closed(self, ids: list[int]) -> list[str]:
        """As much of the row as leaves room for an EOS, and as many of those as fill it."""
        kept = len(ids) - 1
        while (spare := len(ids) - self._count(runs := self._runs(ids[:kept]))) < 1:
            kept = max(kept + spare - 1, 0)
        return [*runs, self._decoder.text([self._eos] * spare)]
