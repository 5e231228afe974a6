"""What a caller passes to `put`, as the messages that carry it."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.live import check_put_source
from calibfeed.contract.recipe import Source
from calibfeed.contract.wire.puts import TOKEN_COLUMNS, as_array, split_tokens
from calibfeed.contract.wire.recipes import encode_source
from calibfeed.prepare.memory_rows import json_line, visible_rows
from calibfeed.v1 import live_pb2

_PIECE_BYTES = 1024**2


def put_messages(live_id: str, key: str, records: Any) -> list[live_pb2.PutRequest]:
    """Encodes the records once, so that a retry sends the same ones."""
    source = records if isinstance(records, Source) else Source(rows=_as_records(records))
    if source.rows is None:
        raise InvalidRequest(
            "A put takes records that are in memory, not a path. Read the file, or prepare it and "
            "mix it with the sealed table, as Source('table://NAME')."
        )
    check_put_source(source)
    lines: list[str] = []
    arrays: list[Any] = []
    for number, record in enumerate(visible_rows(source.rows)):
        rest, columns = split_tokens(record)
        lengths = json.dumps({name: len(values) for name, values in columns.items()})
        lines.append(f"[{json_line(rest, number)},{lengths}]\n")
        arrays += map(np.ascontiguousarray, columns.values())
    text, tokens = "".join(lines).encode(), b"".join(arrays)
    messages = [
        live_pb2.PutRequest(
            lines=text[at : at + _PIECE_BYTES], tokens=tokens[at : at + _PIECE_BYTES]
        )
        for at in range(0, max(len(text), len(tokens), 1), _PIECE_BYTES)
    ]
    options = encode_source(replace(source, path="put", rows=None))
    messages[0].MergeFrom(live_pb2.PutRequest(live_id=live_id, key=key, source=options))
    return messages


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
