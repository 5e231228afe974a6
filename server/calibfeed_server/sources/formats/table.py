"""Finds a format's code by its name, and a file's format by `format=`, its bytes and its name."""

import functools
import importlib
import re
from typing import cast

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.formats import FORMATS, format_of
from calibfeed.contract.media_files import media_kind
from calibfeed.contract.options import changed_options
from calibfeed_server.sources.formats import compression
from calibfeed_server.sources.formats.base import FileFormat, Reader, Reading
from calibfeed_server.sources.formats.media_files import MediaReader
from calibfeed_server.sources.shard import Shard

_NOT_DATA = {
    rb"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    rb"\xd0\xcf\x11\xe0": "an Office document. Save it as CSV or text",
    rb"BZh\d1AY&SY|\xfd7zXZ\x00": "compressed with bzip2 or xz. Use gzip or zstd",
    rb"(?s).{257}ustar[\0 ]": "a tar archive. Unpack it",
    rb"%PDF-\d": "a PDF document. Extract its text",
    rb"\x80[\x02-\x05]": "a pickle, which is never loaded. Save the records as JSON Lines",
    rb"version https://git-lfs\.": "a Git LFS pointer. Run `git lfs pull`",
}
_WEB_PAGE = re.compile(rb"\s*<(!doctype html|html)", re.IGNORECASE)


@functools.cache
def file_format(name: str) -> FileFormat:
    """The code of a format. It is imported on first use, so that a server starts without any."""
    return cast(FileFormat, importlib.import_module(f"{__package__}.{name}").FORMAT)


def open_reader(number: int, shard: Shard, reading: Reading) -> Reader:
    """Opens a file in its format. Refuses an option that is only for other formats."""
    name = reading.source.format or format_of(shard.name)
    if not name and media_kind(shard.name):
        return MediaReader(number, shard, reading)
    if not name or shard.path or not file_format(name).read_from_end:
        name = _by_first_bytes(compression.head(shard, reading.settings), name, shard.name)
    for option in changed_options(reading.source):
        takers = [other for other in FORMATS if option in file_format(other).options]
        if takers and name not in takers:
            raise InvalidRequest(
                f"{option}= is for {' and '.join(sorted(takers))} files, but {shard.name} is "
                f"read as {name}. Leave it out, or pass format={min(takers)!r}."
            )
    reader = file_format(name).reader
    assert reader, f"The table says that {name} is read, but it has no reader."
    return reader(number, shard, reading)


def _by_first_bytes(head: bytes, named: str | None, file: str) -> str:
    """The format whose magic bytes a file starts with, or else the one that was named."""
    for name in FORMATS:
        if head.startswith(file_format(name).magic):
            return name
    for pattern, advice in _NOT_DATA.items():
        if re.match(pattern, head):
            raise InvalidRequest(f"{file} is {advice}.")
    if named != "text" and _WEB_PAGE.match(head):
        raise InvalidRequest(f"{file} is a web page. Use the address of the raw file.")
    if named is None and file.lower().endswith((".safetensors", ".npy")):
        raise InvalidRequest(
            f"{file} has a format that is only exported. Use JSON Lines or Parquet."
        )
    if named is None:
        raise InvalidRequest(
            f"The name {file} does not say what format it has. Pass format= ({', '.join(FORMATS)})."
        )
    return named
