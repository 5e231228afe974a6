"""A short cut for a put of bare ids that the pipeline would keep as they are.

Such a put needs no worker. It is stored as it came, and its records are hashed at the seal. Any put
that might be cut, dropped or refused is left to the pipeline, so that only that has messages.
"""

import contextlib
import functools
import struct
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from calibfeed.contract.wire.puts import TOKEN_TYPE, BareRows
from calibfeed_server.pipeline.report.histograms import histogram
from calibfeed_server.store.live.parts import Body, Put, checksum_of
from calibfeed_server.store.live.table import LiveTable
from calibfeed_server.store.row_blocks import RowBlock

# Findings come from the pipeline, so it gets all puts until it has had so many rows or bytes.
EXAMINED_ROWS = 256
EXAMINED_BYTES = 512 * 1024
# Larger puts would hold up the event loop.
_MOST_TOKENS = 2**20
_MOST_ROWS = 4096
_REMEMBERED_SHAPES = 16

_SHAPING = ("max_token_share", "dedupe", "loss_mask", "exclude")


def direct_part(table: LiveTable, key: str, rows: BareRows) -> tuple[Put, Body] | None:
    """The part of a put, or None if the pipeline must make it."""
    recipe, ids, lengths = table.terms["recipe"], rows.ids, rows.lengths
    seq_len = recipe["seq_len"]
    least = seq_len if recipe["fit"] in ("full", "window") else max(recipe["min_len"] or 0, 1)
    if (
        (table.examined_rows < EXAMINED_ROWS and table.examined_size < EXAMINED_BYTES)
        or not (0 < len(ids) <= _MOST_TOKENS and len(lengths) <= _MOST_ROWS)
        or table.terms["is_processor"]
        or recipe["fit"] not in ("truncate", "full", "window")
        or any(recipe[option] for option in _SHAPING)
        or not least <= min(lengths) <= max(lengths) <= seq_len
        # As unsigned numbers, negative ids are too large as well.
        or ids.view(f"<u{ids.itemsize}").max() >= table.terms["model"]["vocab_size"]
    ):
        return None
    report = _report(tuple(lengths), seq_len)
    body = (head := struct.pack(f"<{len(lengths)}I", *lengths)), ids.data
    size, checksum, kind = len(head) + ids.nbytes, checksum_of(*body), ids.dtype.str
    return Put(key, time.time(), report, table_bytes=size, checksum=checksum, bare_type=kind), body


@contextlib.contextmanager
def examining(table: LiveTable, rows: BareRows | None) -> Iterator[None]:
    """Counts a put as examined while it takes the long way, which others then need not take.

    Otherwise all writers that start together would wait for workers. If this put fails, or keeps
    too few rows, a later one is examined.
    """
    count, size = (len(rows.lengths), len(rows.ids) * TOKEN_TYPE.itemsize) if rows else (0, 0)
    table.examined_rows += count
    table.examined_size += size
    try:
        yield
    finally:
        table.examined_rows -= count
        table.examined_size -= size


@functools.lru_cache(_REMEMBERED_SHAPES)
def _report(lengths: tuple[int, ...], seq_len: int) -> dict[str, Any]:
    """The report of a put whose rows are all kept. Puts of one shape share it."""
    counts = Counter(lengths)
    totals = {
        **dict.fromkeys(("rows", "rows_read", "rows_kept"), len(lengths)),
        "dropped": {},
        "tokens": sum(lengths),
        "tokens_cut": 0,
        "longest_segment": max(counts),
        "histogram": histogram(counts, [seq_len], counts),
    }
    source = {"name": "The put", "form": "tokens", "notes": [], "columns_left_out": []}
    source_details: dict[str, object] = {"left_out_by_template": {}, "first_bad_row": None}
    return {**totals, "findings": [], "sources": [{**source, **source_details, **totals}]}


def direct_hashes(table: LiveTable, put: Put, rows: RowBlock) -> bytes:
    """The hashes that the pipeline would have given the records of such a put."""
    from calibfeed_server.pipeline.records.hashing import token_hashes

    tokens, places = rows.lists["input_ids"], np.arange(len(rows))
    tokens = tokens._replace(values=tokens.values.astype(np.int32))
    return token_hashes([position_of(table, put.key)], places * 0, places, tokens).tobytes()


def position_of(table: LiveTable, key: str | None) -> str:
    """What the positions of a put's records are hashed with, in the place of a file's digest."""
    return f"{table.id} {key}"
