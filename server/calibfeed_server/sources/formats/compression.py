"""A file's bytes with gzip or zstd undone. The bytes, not the name, say which it is."""

import contextlib
import re
from collections.abc import Callable, Generator, Iterator
from typing import BinaryIO, cast

import pyarrow as pa

from calibfeed.contract.errors import InvalidRequest
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.sources.formats.base import is_system_fault
from calibfeed_server.sources.shard import Shard

HEAD_BYTES = 64 * 1024
CHUNK_BYTES = 512 * 1024

_CODECS = {rb"\x1f\x8b": "gzip", rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": "zstd"}


def codec_of(shard: Shard) -> str | None:
    with shard.open() as file:
        head = file.read(4)
    return next((codec for magic, codec in _CODECS.items() if re.match(magic, head)), None)


@contextlib.contextmanager
def decompressed(shard: Shard) -> Iterator[BinaryIO]:
    with shard.open() as file:
        yield _undone(file, codec_of(shard))


def _undone(file: BinaryIO, codec: str | None) -> BinaryIO:
    return cast(BinaryIO, pa.CompressedInputStream(file, codec)) if codec else file


def chunks(
    shard: Shard, settings: Settings, tell: Callable[[float], None] = lambda ratio: None
) -> Generator[bytes, None, None]:
    """The file's decompressed bytes. The first chunk has at most `HEAD_BYTES`.

    `tell` is told how many bytes each stored one has given so far.
    """
    total = 0
    try:
        with shard.open() as stored:
            file = _undone(stored, codec_of(shard))
            while chunk := file.read(CHUNK_BYTES if total else HEAD_BYTES):
                total += len(chunk)
                tell(total / stored.tell())
                if isinstance(file, pa.CompressedInputStream):
                    what = f"{shard.name}, decompressed,"
                    settings.enforce("max_decompressed_bytes", total, what)
                yield chunk
    except (OSError, pa.ArrowException) as error:
        if is_system_fault(error):
            raise
        raise InvalidRequest(
            f"{shard.name} is damaged or cut off ({error}). Copy or download it again."
        ) from None


def head(shard: Shard, settings: Settings) -> bytes:
    with contextlib.closing(chunks(shard, settings)) as parts:
        return next(parts, b"")
