"""Safetensors in exllamav3's layout: `input_ids`, padded on the right, and each row's `lengths`."""

import json
from collections.abc import Iterator

import numpy as np

from calibfeed_server.sources.formats.base import FileFormat
from calibfeed_server.sources.formats.writing import Export

_ID_BYTES = 8


def _write(export: Export) -> Iterator[bytes]:
    column, pad = export.table.input_ids, export.manifest["model"]["pad_token_id"]
    rows, width = len(column.lengths), int(column.lengths.max())
    middle, end = rows * width * _ID_BYTES, rows * (width + 1) * _ID_BYTES
    header = {
        "__metadata__": export.label(),
        "input_ids": {"dtype": "I64", "shape": [rows, width], "data_offsets": [0, middle]},
        "lengths": {"dtype": "I64", "shape": [rows], "data_offsets": [middle, end]},
    }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % _ID_BYTES)  # So that the tensors are aligned.
    yield len(text).to_bytes(8, "little") + text
    for group in export.groups(width):
        padded = np.full((len(group), width), pad, "<i8")
        for cells, row in zip(padded, group, strict=True):
            cells[: column.lengths[row]] = column[row]
        yield padded.tobytes()
    yield from export.numbers(column.lengths, "<i8")


FORMAT = FileFormat(writers=(_write,))
