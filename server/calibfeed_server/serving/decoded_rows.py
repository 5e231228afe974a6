"""Rows for people to look at: their text, and the records that they came from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.plurals import counted
from calibfeed.contract.wire.packed import decode_row
from calibfeed_server.store.local.readers import Opened
from calibfeed_server.store.table import Rows

if TYPE_CHECKING:
    from calibfeed_server.pipeline.tokenizer.decoding import Decoder, Piece

# A loaded tokenizer takes up to a few hundred megabytes. Only the inspection thread uses these.
_decoders: LRUCache[str, "Decoder"] = LRUCache(maxsize=2)

_MOST_LIVE_ROWS = 1024

TensorInfo = tuple[str, str, tuple[int, ...]]


@dataclass(frozen=True)
class DecodedRow:
    index: int
    source: int
    records: list[tuple[int, int]]
    input_ids: list[int]
    loss_mask: list[int]
    pieces: "list[Piece]"
    tensors: list[TensorInfo]


@dataclass(frozen=True)
class Excerpt:
    """Some rows of a live table, with what lists and holds the copy of its tokenizer."""

    table: Rows
    manifest: dict[str, Any]
    folder: Path


Readable = Opened | Excerpt


def decoder_of(opened: Readable) -> "Decoder | None":
    """The decoder for a table, or None if the table has no copy of its tokenizer."""
    # Imported here, so that a server which only feeds never loads `tokenizers`.
    from calibfeed_server.pipeline.tokenizer.decoding import TOKENIZER_FILE, Decoder

    if (file := opened.manifest["files"].get(TOKENIZER_FILE)) is None:
        return None
    if file["digest"] not in _decoders:
        _decoders[file["digest"]] = Decoder(opened.folder)
    return _decoders[file["digest"]]


def choose_rows(opened: Opened, indexes: Sequence[int], source: int | None) -> NDArray[Any]:
    """The table's rows that `indexes` name among those of `source`. No indexes name all."""
    table, sources = opened.table, opened.manifest["report"]["sources"]
    if source is None:
        whose, rows = "The table", np.arange(table.num_rows)
    elif source < len(sources):
        whose, rows = f"Source {source}", np.flatnonzero(table.source == source)
    else:
        raise InvalidRequest(
            f"There is no source {source}. The table's are numbered 0 to {len(sources) - 1}."
        )
    _check_within(indexes, len(rows), whose)
    return rows[np.array(indexes, np.int64)] if indexes else rows


def choose_live_rows(count: int, indexes: Sequence[int], source: int | None) -> NDArray[Any]:
    """`choose_rows` for a live table, whose rows are copied and so must be few."""
    if source or not 0 < len(indexes) <= _MOST_LIVE_ROWS:
        raise InvalidRequest(
            f"A live table has only source 0, and shows 1 to {_MOST_LIVE_ROWS:,} rows a call."
        )
    _check_within(indexes, count, "The live table")
    return np.array(indexes, np.int64)


def _check_within(indexes: Sequence[int], count: int, whose: str) -> None:
    if indexes and (last := max(indexes)) >= count:
        has = counted(count, "row")
        raise InvalidRequest(f"{whose} has {has}, from 0, so there is no row {last}.")


def decode_rows(table: Rows, rows: NDArray[Any], decoder: "Decoder | None") -> Iterator[DecodedRow]:
    for index in map(int, rows):
        ids = table.input_ids[index].tolist()
        mask = [] if table.loss_mask is None else table.loss_mask[index].tolist()
        files, places = table.record_files[index].tolist(), table.record_indexes[index].tolist()
        tensors = {} if table.packed is None else decode_row(table.packed[index])
        yield DecodedRow(
            index=index,
            source=int(table.source[index]),
            records=list(zip(files, places, strict=True)),
            input_ids=ids,
            loss_mask=mask,
            pieces=decoder.pieces(ids, mask or None) if decoder else [],
            tensors=[(name, each.dtype.name, each.shape) for name, each in tensors.items()],
        )
