"""Megatron's indexed data set: all ids in a .bin, and an .idx in which each row is a document."""

import struct
from collections.abc import Iterator

import numpy as np

from calibfeed_server.sources.formats.base import FileFormat
from calibfeed_server.sources.formats.writing import Export

_MAGIC = b"MMIDIDX\0\0"
_VERSION = 1
_TYPE_CODES = {"<u2": 8, "<i4": 4}
_SMALL_VOCABULARY = 65_500  # Below this size, Megatron's own tools write 16 bits an id.


def _id_type(export: Export) -> str:
    return "<u2" if export.manifest["model"]["vocab_size"] < _SMALL_VOCABULARY else "<i4"


def _ids(export: Export) -> Iterator[bytes]:
    return export.tokens(_id_type(export))


def _index(export: Export) -> Iterator[bytes]:
    """The rows' lengths, their offsets in bytes, and the row at which each document starts."""
    lengths, kind = export.table.input_ids.lengths, _id_type(export)
    rows = len(lengths)
    yield _MAGIC + struct.pack("<QBQQ", _VERSION, _TYPE_CODES[kind], rows, rows + 1)
    yield from export.numbers(lengths, "<i4")
    yield from export.numbers((np.cumsum(lengths) - lengths) * np.dtype(kind).itemsize, "<i8")
    yield from export.numbers(np.arange(rows + 1), "<i8")


FORMAT = FileFormat(writers=(_ids, _index))
