"""What a format's writer is given: a table, to be written a few rows at a time."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from calibfeed_server.sources.formats import export_labels
from calibfeed_server.store.manifest import Manifest
from calibfeed_server.store.table import Table, list_array

if TYPE_CHECKING:
    from calibfeed_server.pipeline.tokenizer.decoding import Decoder

# The most that a group of rows holds, which is all that an export keeps in memory.
_GROUP_TOKENS = 1 << 18
_GROUP_ROWS = 2048


@dataclass(frozen=True)
class Export:
    manifest: Manifest
    table: Table
    decoder: Callable[[], "Decoder | None"]  # Loads what turns the table's ids back into text.

    @property
    def id(self) -> str:
        return str(self.manifest["id"])

    def label(self) -> dict[str, str]:
        """Metadata that names the table and its tokenizer, for a format that can hold any."""
        decoder = self.decoder()
        return export_labels.make(self.manifest, decoder.vocabulary() if decoder else None)

    def tokens(self, dtype: str) -> Iterator[bytes]:
        """All rows' ids, one after another."""
        for group in self.groups():
            yield (
                np.concatenate([self.table.input_ids[row] for row in group]).astype(dtype).tobytes()
            )

    def columns(self) -> dict[str, Callable[[int], NDArray[Any]]]:
        """A model's inputs, each as a function of the row, so that tools can pass a row on."""
        table = self.table
        columns: dict[str, Callable[[int], NDArray[Any]]] = {
            "input_ids": table.input_ids.__getitem__,
            "attention_mask": lambda row: np.ones(table.input_ids.lengths[row], np.int8),
        }
        if (mask := table.loss_mask) is not None:
            columns["loss_mask"] = lambda row: mask[row].astype(np.int8)
        if (table.segments.lengths > 1).any():
            columns["position_ids"] = lambda row: np.concatenate(
                [np.arange(length, dtype=np.int32) for length in table.segments[row]]
            )
        return columns

    def numbers(self, values: NDArray[Any], dtype: str) -> Iterator[bytes]:
        """The bytes of a number for each row."""
        for start in range(0, len(values), _GROUP_TOKENS):
            yield values[start : start + _GROUP_TOKENS].astype(dtype).tobytes()

    def groups(self, width: int = 0) -> Iterator[range]:
        """The numbers of all rows, in groups that are small enough to write, padded to `width`."""
        start = 0
        while start < self.table.num_rows:
            ends = np.cumsum(self.table.input_ids.lengths[start : start + _GROUP_ROWS].clip(width))
            stop = start + max(1, int(ends.searchsorted(_GROUP_TOKENS, "right")))
            yield range(start, stop)
            start = stop

    def through_arrow(self, open_writer: Callable[[Any, Any], Any]) -> Iterator[bytes]:
        """The bytes that one of Arrow's writers makes of `columns`, a group at a time."""
        columns, sink = self.columns(), io.BytesIO()
        dtypes = {name: of(0).dtype.type for name, of in columns.items()}
        # Plain lists, since older releases of `datasets` cannot read large ones.
        schema = pa.schema([(name, pa.list_(pa.from_numpy_dtype(t))) for name, t in dtypes.items()])
        schema = schema.with_metadata(self.label())
        with open_writer(sink, schema) as writer:
            for group in self.groups():
                arrays = [
                    list_array(list(map(of, group)), dtypes[name]).cast(schema.field(name).type)
                    for name, of in columns.items()
                ]
                writer.write_batch(pa.RecordBatch.from_arrays(arrays, schema=schema))
                yield sink.getvalue()
                sink.truncate(sink.seek(0))  # Arrow counts its own position in the file.
        yield sink.getvalue()
