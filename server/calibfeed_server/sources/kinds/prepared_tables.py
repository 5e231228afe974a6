"""`table://ID`: the rows of a table in the cache, as records that hold tokens.

`rpc/references.py` has turned a name into the id, and keeps the table in the cache folder.
"""

import dataclasses
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from calibfeed.contract.errors import InvalidRequest, NotFound
from calibfeed.contract.options import changed_options
from calibfeed.contract.recipe import SHARE_OPTIONS, Source
from calibfeed.contract.table_addresses import SCHEME
from calibfeed_server.sources.access import Access
from calibfeed_server.sources.kinds.base import Data, Listing, ResolvedSource
from calibfeed_server.sources.kinds.file_sets import check_revision
from calibfeed_server.sources.sampling import layout
from calibfeed_server.sources.shard import Shard
from calibfeed_server.store import manifest as manifests
from calibfeed_server.store.digests import json_digest
from calibfeed_server.store.manifest import MANIFEST_FILE, Manifest
from calibfeed_server.store.table import TABLE_FILE, Table, list_array

_OPTIONS = ("split", "revision", "concat", *SHARE_OPTIONS)
_BATCH_TOKENS = 1 << 20

Columns = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class PreparedTable(Data):
    id: str
    revision: str  # A digest of its rows and of the tokenizer that they are for.
    selections: tuple[layout.Selection, ...]
    unpacked: bool = False  # Whether each sample of a row that holds several is a record.

    def folder(self, access: Access) -> Path:
        return _folder(self.id, access)

    def manifest(self, access: Access) -> Manifest:
        return _manifest(self.id, access)

    def check_unchanged(self, access: Access) -> None:
        check_revision(SCHEME + self.id, _revision(self.manifest(access)), self.revision)

    def file_id(self, name: str) -> str:
        return self.revision + " unpacked" * self.unpacked

    def listing(self, source: Source, access: Access, scratch: Path) -> Listing:
        path = self.folder(access) / TABLE_FILE
        if ((table := Table(path)).segments.lengths > 1).any():
            path = scratch / TABLE_FILE
            _write(_records(table, self.unpacked), path)
        return Listing(source, {TABLE_FILE: Shard.local(TABLE_FILE, path)}, self.selections)


def resolve(source: Source, access: Access) -> ResolvedSource:
    if not re.fullmatch("[0-9a-f]{32}", id := source.label.removeprefix(SCHEME)):
        raise InvalidRequest(f"A preset cannot stand for {source.label}. Pass it as the source.")
    if others := [name for name in changed_options(source) if name not in _OPTIONS]:
        raise InvalidRequest(
            f"{source.label} holds tokens, so {others[0]}= does not apply to it. It takes split=, "
            "num_samples= and weight=."
        )
    try:
        revision = _revision(_manifest(id, access))
    except NotFound:
        if source.revision is None:
            raise
        revision = source.revision  # What was made from the table may still be cached.
    check_revision(source.label, revision, source.revision)
    selections = layout.select([TABLE_FILE], source, [])
    identity = {"table": revision, "rows": [str(selection.rows) for selection in selections]}
    exact = dataclasses.replace(source, revision=revision)
    return ResolvedSource(source, identity, exact, (), PreparedTable(id, revision, selections))


def _folder(id: str, access: Access) -> Path:
    return access.settings.cache_dir / "tables" / id


def _manifest(id: str, access: Access) -> Manifest:
    try:
        return manifests.parse((_folder(id, access) / MANIFEST_FILE).read_bytes(), id)
    except (FileNotFoundError, manifests.Damaged):
        raise NotFound(
            f"The source {SCHEME}{id} is no longer on the server. A name or a pin keeps a table "
            "from eviction."
        ) from None


def _revision(manifest: Manifest) -> str:
    return json_digest([manifests.table_digest(manifest), manifest["identity"]["tokenizer"]])


def _records(table: Table, unpacked: bool) -> Iterator[Columns]:
    """The records of a table whose rows hold several samples. Positions restart at each sample."""
    for row in range(table.num_rows):
        lengths = table.segments[row].tolist()
        columns = {"input_ids": table.input_ids[row]}
        if table.loss_mask is not None:
            columns["loss_mask"] = table.loss_mask[row]
        if unpacked:
            for start, end in itertools.pairwise(itertools.accumulate(lengths, initial=0)):
                yield {name: values[start:end] for name, values in columns.items()}
        else:
            positions = [np.arange(length, dtype=np.int32) for length in lengths]
            yield columns | {"position_ids": np.concatenate(positions)}


def _write(records: Iterator[Columns], path: Path) -> None:
    batches = _batches(records)
    first = next(batches)
    with pa.ipc.new_file(str(path), first.schema) as writer:
        for batch in itertools.chain([first], batches):
            writer.write_batch(batch)


def _batches(records: Iterator[Columns]) -> Iterator[Any]:
    for first in records:
        group, tokens = [first], len(first["input_ids"])
        while tokens < _BATCH_TOKENS and (record := next(records, None)):
            group.append(record)
            tokens += len(record["input_ids"])
        arrays = [
            list_array([each[name] for each in group], first[name].dtype.type) for name in first
        ]
        yield pa.RecordBatch.from_arrays(arrays, names=list(first))
