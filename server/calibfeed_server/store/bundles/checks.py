"""Checks that what a bundle holds can be listed and served like a table that was built here.

Digests only show that a bundle is as its writer left it, and anyone can be its writer.
"""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import zstandard

from calibfeed.contract.errors import InvalidRequest
from calibfeed_server.store.manifest import MANIFEST_FILE, TOKENIZER_FILE, Manifest
from calibfeed_server.store.record_hashes import HASH_BYTES, HASHES_FILE
from calibfeed_server.store.table import TABLE_FILE, Table

_MOST_FILES = 64
_HASHES_HEADER_BYTES = 16
_MOST_TOKENIZER_BYTES = 512 * 1024**2
_FRAME_HEADER_BYTES = 18  # The longest of zstd.
# With a dot in it, no name is that of a mark such as `pinned`.
_FILE_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,63}(\.[a-z0-9]{1,16}){1,3}")

# What servers and clients take for granted in a manifest. A list stands for any number of its item.
_SHAPE = {
    "id": str,
    "created": (int, float),
    "num_rows": int,
    "files": {TABLE_FILE: dict},
    "identity": {"pipeline": int, "tokenizer": str},
    "model": {
        "vocab_size": int,
        "pad_token_id": int,
        "padding_side": str,
        "model_input_names": [str],
    },
    "recipe": {
        "sources": [{"path": str}],
        "tokenizer": {"path": str},
        "seq_len": int,
        "fit": str,
        "seed": int,
        "shuffle": bool,
    },
    "report": {
        "tokens": int,
        "histogram": [dict],
        "findings": [{"message": str, "remedy": str}],
        "sources": [{"name": str, "files": [str], "notes": [str]}],
    },
}
_COLUMNS = {
    "input_ids": "large_list<item: int32>",
    "segments": "large_list<item: int32>",
    "record_files": "large_list<item: int32>",
    "record_indexes": "large_list<item: int64>",
    "source": "int32",
}
_OPTIONAL_COLUMNS = dict.fromkeys(("loss_mask", "packed"), "large_list<item: uint8>")


def damaged(reason: str) -> InvalidRequest:
    return InvalidRequest(f"It is damaged or was edited: {reason}. Copy or export it again.")


def check_manifest(manifest: Manifest) -> None:
    _check_shape(manifest, _SHAPE, MANIFEST_FILE)
    if "origin" in manifest:
        _check_shape(manifest["origin"], {"kind": str}, f"{MANIFEST_FILE}: origin")
    if not re.fullmatch("[0-9a-f]{32}", manifest["id"]):
        raise damaged(f"{manifest['id']!r:.80} is not an id")
    if len(manifest["files"]) > _MOST_FILES:
        raise damaged(f"it lists more than {_MOST_FILES} files")
    for name, listed in manifest["files"].items():
        if name == MANIFEST_FILE or not _FILE_NAME.fullmatch(name):
            raise damaged(f"a table cannot have a file called {name!r:.120}")
        _check_shape(listed, {"digest": str, "size": int}, f"{MANIFEST_FILE}: files: {name}")


def _check_shape(value: Any, shape: Any, place: str) -> None:
    kind: Any = type(shape) if isinstance(shape, (dict, list)) else shape
    if not isinstance(value, kind) or (kind is int and value < 0):
        raise damaged(f"{place} is missing, or is not what it should be")
    if isinstance(shape, dict):
        for key, part in shape.items():
            _check_shape(value.get(key), part, f"{place}: {key}")
    elif isinstance(shape, list):
        for item in value:
            _check_shape(item, shape[0], place)


def check_companions(folder: Path) -> None:
    """Checks that the files beside the rows can be loaded, and in bounded memory."""
    hashes = folder / HASHES_FILE
    if hashes.exists() and hashes.stat().st_size % (3 * HASH_BYTES) != _HASHES_HEADER_BYTES:
        raise damaged(f"{HASHES_FILE} does not hold whole records")
    if (tokenizer := folder / TOKENIZER_FILE).exists():
        try:
            with tokenizer.open("rb") as file:
                size = zstandard.frame_content_size(file.read(_FRAME_HEADER_BYTES))
        except zstandard.ZstdError:
            size = -1
        if not 0 < size <= _MOST_TOKENIZER_BYTES:
            raise damaged(f"{TOKENIZER_FILE} is not a compressed tokenizer")


def check_table(folder: Path, manifest: Manifest) -> int:
    """Checks the layout of the rows, without reading their tokens. Returns the longest's length."""
    try:
        _check_arrow(folder / TABLE_FILE)
        table = Table(folder / TABLE_FILE)
    except (pa.ArrowException, OSError, ValueError):
        raise damaged(f"{TABLE_FILE} is not an Arrow file as calibfeed writes it") from None
    lengths, sources = table.input_ids.lengths, range(len(manifest["report"]["sources"]))
    agreements = {
        "the number of rows": 0 < table.num_rows == manifest["num_rows"],
        "the rows' sources": all(int(each) in sources for each in np.unique(table.source)),
        "the loss mask": table.loss_mask is None
        or np.array_equal(table.loss_mask.lengths, lengths),
        "the segments": np.array_equal(_segment_sums(table), lengths),
        "the records": np.array_equal(table.record_files.lengths, table.record_indexes.lengths),
    }
    for what, agrees in agreements.items():
        if not agrees:
            raise damaged(f"{TABLE_FILE} is at odds with itself or its manifest about {what}")
    return int(lengths.max())


def _check_arrow(path: Path) -> None:
    """Raises ValueError unless the columns are a table's, and are read in place from the file."""
    with pa.memory_map(str(path)) as file:
        whole = file.read_buffer()
        reader = pa.ipc.open_file(whole)
        columns = {field.name: str(field.type) for field in reader.schema}
        known = _COLUMNS.items() <= columns.items() <= (_COLUMNS | _OPTIONAL_COLUMNS).items()
        if not known or len(columns) < len(reader.schema):
            raise ValueError("other columns")
        for batch in map(reader.get_batch, range(reader.num_record_batches)):
            batch.validate(full=True)
            for column in batch.columns:
                buffers = [each for each in column.buffers() if each is not None and each.size]
                places = (each.address - whole.address for each in buffers)
                if column.null_count or not all(
                    0 <= at < whole.size and not at % 8 for at in places
                ):
                    raise ValueError("missing values, or compressed ones")


def _segment_sums(table: Table) -> Any:
    sums = [np.empty(0, np.int64)]
    for chunk in table.arrow["segments"].chunks:
        _, offset_buffer, _, value_buffer = chunk.buffers()
        offsets = np.frombuffer(offset_buffer, np.int64, len(chunk) + 1)
        values = np.frombuffer(value_buffer, np.int32, offsets[-1])
        running = np.concatenate([[0], np.cumsum(values, dtype=np.int64)])
        sums.append(np.diff(running[offsets]) if (values >= 0).all() else np.full(len(chunk), -1))
    return np.concatenate(sums)
