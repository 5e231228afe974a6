"""What a caller passes to `put`, as the messages that carry it."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.live import check_put_source
from calibfeed.contract.recipe import Source
from calibfeed.contract.wire.framing import serialized_put
from calibfeed.contract.wire.puts import TOKEN_COLUMNS, BareRows, as_array, split_tokens
from calibfeed.contract.wire.recipes import encode_source
from calibfeed.prepare.memory_rows import json_line, visible_rows
from calibfeed.v1 import live_pb2

_PIECE_BYTES = 1024**2

# A record without its columns of tokens, and those columns.
_Split = tuple[Any, dict[str, Any]]


def put_messages(live_id: str, key: str, records: Any, note: str = "") -> list[bytes]:
    """Serializes the put's pieces once, so that a retry sends the same ones.

    A single message is a request of PutAtOnce or PutEach, and several are those of Put.
    """
    first = live_pb2.PutRequest(live_id=live_id, key=key, note=note)
    bare, split = _matrix(records), []
    if isinstance(records, Source):
        first.source.CopyFrom(encode_source(replace(_checked(records), path="put", rows=None)))
        split = list(map(split_tokens, visible_rows(records.rows)))
    elif bare is None:
        split = list(map(split_tokens, visible_rows(Source(rows=_as_records(records)).rows)))
        bare = _bare_rows(split)
    lines, data = _as_lines(split) if bare is None else (b"", bare.ids.data)
    if bare is not None:
        first.row_lengths.extend(bare.lengths)
        first.narrow = bare.narrow
    tokens, messages = memoryview(data).cast("B"), []
    starts = range(0, max(len(lines), len(tokens), 1), _PIECE_BYTES)
    for start in starts:
        head, piece = live_pb2.PutRequest() if start else first, slice(start, start + _PIECE_BYTES)
        head.lines = lines[piece]
        messages.append(serialized_put(head, tokens[piece], whole=len(starts) == 1))
    return messages


def _checked(source: Source) -> Source:
    if source.rows is None:
        raise InvalidRequest(
            "A put takes records that are in memory, not a path. Read the file, or prepare it and "
            "mix it with the sealed table, as Source('table://NAME')."
        )
    check_put_source(source)
    return source


def _as_lines(split: list[_Split]) -> tuple[bytes, bytes]:
    lines = []
    for number, (rest, own) in enumerate(split):
        lengths = json.dumps({name: len(each) for name, each in own.items()})
        lines.append(f"[{json_line(rest, number)},{lengths}]\n")
    arrays = [np.ascontiguousarray(each).data for _, own in split for each in own.values()]
    return "".join(lines).encode(), b"".join(arrays)


def _matrix(given: Any) -> BareRows | None:
    """The rows of a matrix of ids, with no work for each of them."""
    ids = as_array(given)
    if isinstance(ids, np.ndarray) and ids.ndim == 2 and ids.dtype.kind in "iu" and len(ids):
        return BareRows.narrowed(ids, [ids.shape[1]] * len(ids))
    return None


def _bare_rows(split: list[_Split]) -> BareRows | None:
    if not split or any(rest or own.keys() != {"input_ids"} for rest, own in split):
        return None
    rows = [own["input_ids"] for _, own in split]
    return BareRows.narrowed(np.concatenate(rows), list(map(len, rows)))


def _as_records(given: Any) -> Any:
    """Takes a batch of tokens apart. That is a matrix of ids, or a tokenizer's dict of them."""
    given = as_array(given)
    if isinstance(given, np.ndarray) and given.ndim == 2:
        given = {"input_ids": given}
    if isinstance(given, Mapping) and _is_batch(given.get("input_ids")):
        return _batch_rows({name: as_array(given[name]) for name in given})
    is_data_set = type(given).__module__.startswith("datasets")
    if not is_data_set and (isinstance(given, (str, Mapping)) or not isinstance(given, Iterable)):
        raise InvalidRequest(f"put takes a list of records, not {given!r:.80}. Write [record].")
    return given


def _is_batch(ids: Any) -> bool:
    return hasattr(ids, "__len__") and all(np.ndim(as_array(row)) == 1 for row in ids[:1])


def _batch_rows(batch: dict[str, Any]) -> Iterator[dict[str, Any]]:
    count = len(batch["input_ids"])
    for name, column in batch.items():
        if name not in (*TOKEN_COLUMNS, "token_type_ids"):
            raise InvalidRequest(
                f"A batch of tokens cannot have {name!r}. It may have {', '.join(TOKEN_COLUMNS)}. "
                "For images or audio, put the records themselves."
            )
        if not hasattr(column, "__len__") or len(column) != count:
            raise InvalidRequest(
                f"{name!r} must have a row for each of the {count:,} of input_ids."
            )
    return ({name: column[row] for name, column in batch.items()} for row in range(count))
