"""NumPy's file of one array, of rows by tokens."""

import io
from collections.abc import Iterator

import numpy as np

from calibfeed.contract.errors import InvalidRequest
from calibfeed_server.sources.formats.base import FileFormat
from calibfeed_server.sources.formats.writing import Export


def _write(export: Export) -> Iterator[bytes]:
    lengths = export.table.input_ids.lengths
    if (width := int(lengths.max())) != lengths.min():
        raise InvalidRequest(
            f"This table's rows have {lengths.min():,} to {width:,} tokens, and in one array "
            "nothing would tell padding from them. Prepare it with fit='pack' or fit='full', or "
            "export .safetensors, which holds the lengths."
        )
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<i4", "fortran_order": False, "shape": (len(lengths), width)}
    )
    yield header.getvalue()
    yield from export.tokens("<i4")


FORMAT = FileFormat(writers=(_write,))
