"""A table as files that other tools read, made a few rows at a time."""

from collections.abc import Iterator

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.formats import TABLE
from calibfeed.contract.wire.packed import decode_row
from calibfeed_server.serving.decoded_rows import decoder_of
from calibfeed_server.sources.formats.table import file_format
from calibfeed_server.sources.formats.writing import Export
from calibfeed_server.store.local.readers import Opened


def export(opened: Opened, format: str) -> Iterator[tuple[str, bytes]]:
    """Yields a file's name within the export's folder ("" if there is none), and its next bytes."""
    table = opened.table
    if table.packed is not None:
        lost = decode_row(table.packed[int(table.packed.lengths.argmax())])
        raise InvalidRequest(
            f"This table's rows hold tensors beside their tokens ({', '.join(lost)}), and an "
            "export would lose them. Export it as FILE.calibfeed, or read it with a loader."
        )
    given = Export(opened.manifest, table, lambda: decoder_of(opened))
    for name, write in zip(TABLE[format].parts, file_format(format).writers, strict=True):
        yield from ((name, data) for data in write(given))
