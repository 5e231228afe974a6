"""A short cut for a put of bare ids that the pipeline would keep as they are.

Such a put needs no worker. It is stored as it came, and its records are hashed at the seal. Any put
that might be cut, dropped or refused is left to the pipeline, so that only that has messages.
"""

import functools
import struct
import time
from collections import Counter
from typing import Any

import numpy as np

from calibfeed.contract.wire.puts import BareRows
from calibfeed_server.pipeline.report.histograms import histogram
from calibfeed_server.store.live.parts import Body, Put, checksum_of
from calibfeed_server.store.live.table import LiveTable
from calibfeed_server.store.row_blocks import RowBlock

# Larger puts would hold up the event loop.
_MOST_TOKENS = 2**20
_MOST_ROWS = 4096
_REMEMBERED_SHAPES = 16

_SHAPING = ("max_token_share", "dedupe", "loss_mask", "exclude")


def is_kept_whole(table: LiveTable, rows: BareRows) -> bool:
    """Whether the pipeline is sure to keep these rows as they are. False for a very large put."""
    recipe, ids, lengths = table.terms["recipe"], rows.ids, rows.lengths
    seq_len = recipe["seq_len"]
    least = seq_len if recipe["fit"] in ("full", "window") else max(recipe["min_len"] or 0, 1)
    return bool(
        0 < len(ids) <= _MOST_TOKENS
        and len(lengths) <= _MOST_ROWS
        and not table.terms["is_processor"]
        and recipe["fit"] in ("truncate", "full", "window")
        and not any(recipe[option] for option in _SHAPING)
        and least <= min(lengths) <= max(lengths) <= seq_len
        # As unsigned numbers, negative ids are too large as well.
        and ids.view(f"<u{ids.itemsize}").max() < table.terms["model"]["vocab_size"]
    )


def direct_part(table: LiveTable, key: str, rows: BareRows) -> tuple[Put, Body]:
    """The part of a put whose rows are kept whole."""
    ids, lengths = rows.ids, rows.lengths
    report = _report(tuple(lengths), table.terms["recipe"]["seq_len"])
    body = (head := struct.pack(f"<{len(lengths)}I", *lengths)), ids.data
    size, checksum, kind = len(head) + ids.nbytes, checksum_of(*body), ids.dtype.str
    return Put(key, time.time(), report, table_bytes=size, checksum=checksum, bare_type=kind), body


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
