"""Arrow IPC, as a file (Feather) or as a stream (`save_to_disk`)."""

import mmap
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from calibfeed_server.sources.formats import compression
from calibfeed_server.sources.formats.base import FileFormat
from calibfeed_server.sources.formats.columnar import ColumnarReader, Wanted, rows_in_a_batch

_FILE_MAGIC = b"ARROW1\0\0"
_STREAM_MAGIC = b"\xff\xff\xff\xff"


class ArrowReader(ColumnarReader):
    kind = "Arrow"
    _mapping: mmap.mmap | None = None
    _total: int | None = None

    def count(self, enough: int | None = None) -> int:
        if self._total is None:
            rows = 0
            with self.parser.explained():
                for _, batch in self._whole_batches():
                    rows += int(batch.num_rows)
                    if enough is not None and rows >= enough and not self.shard.path:
                        return rows
            self._total = rows
        return self._total

    def estimate(self) -> float | None:
        return self._total

    def batches(self, wanted: Wanted) -> Iterator[tuple[int, Any]]:
        for first, batch in self._whole_batches():
            step = rows_in_a_batch(batch.num_rows, batch.get_total_buffer_size())
            for start in range(0, batch.num_rows, step):
                if wanted(first + start, first + min(start + step, batch.num_rows)):
                    yield first + start, batch.slice(start, step)
                    self._give_back_pages()
            if not wanted(first + batch.num_rows, 2**63):
                return

    def _whole_batches(self) -> Iterator[tuple[int, Any]]:
        first = size = 0
        for batch in self._stored_batches():
            if not first:
                self.check_schema(batch.schema)
            batch.validate()
            size += batch.get_total_buffer_size()
            self.check_total_size(size)
            self._give_back_pages()
            yield first, batch
            first += batch.num_rows
        self._total = first

    def _give_back_pages(self) -> None:
        # Mapped pages count as the worker's memory until they are given back.
        if self._mapping is not None:
            self._mapping.madvise(mmap.MADV_DONTNEED)

    def _stored_batches(self) -> Iterator[Any]:
        with compression.decompressed(self.shard) as file:
            is_file = file.read(len(_FILE_MAGIC)) == _FILE_MAGIC
        if self.shard.path and not compression.codec_of(self.shard):
            yield from self._mapped_batches(is_file)
            return
        with compression.decompressed(self.shard) as file:
            # After its magic, a file holds a stream.
            file.read(len(_FILE_MAGIC) if is_file else 0)
            yield from pa.ipc.open_stream(file)

    def _mapped_batches(self, is_file: bool) -> Iterator[Any]:
        """Reads through a memory map, so that a huge batch costs only the rows that are used."""
        with self.shard.open() as file:
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        try:
            buffer = pa.py_buffer(self._mapping)
            if is_file:
                reader = pa.ipc.open_file(buffer)
                yield from map(reader.get_batch, range(reader.num_record_batches))
            else:
                yield from pa.ipc.open_stream(buffer)
        finally:
            self._mapping = None


FORMAT = FileFormat(ArrowReader, magic=(_FILE_MAGIC, _STREAM_MAGIC))
