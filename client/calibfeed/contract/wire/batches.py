"""The messages of Fetch, to protobuf and back."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import Message

from calibfeed.contract.options import option_names
from calibfeed.contract.plan import Plan
from calibfeed.contract.wire.blocks import MESSAGE_BYTES, Block, Tensor
from calibfeed.contract.wire.framing import Received, framed
from calibfeed.contract.wire.recipes import refuse_unknown_fields
from calibfeed.v1 import fetch_pb2

T = TypeVar("T")


def encode_plan(plan: Plan) -> fetch_pb2.Plan:
    return fetch_pb2.Plan(**{name: getattr(plan, name) for name in option_names(Plan)})


def decode_fields(message: Message, kind: type[T]) -> T:
    """The dataclass whose fields have the names of the message's."""
    refuse_unknown_fields(message)
    return kind(**{field.name: value for field, value in message.ListFields()})


def encode_block(block: Block, most: int = MESSAGE_BYTES) -> Iterator[bytes]:
    """Serialized FetchResponses: one, unless the block is a single row of over `most` bytes."""
    parts: list[Any] = [fetch_pb2.FetchResponse(rows=block.rows).SerializeToString()]
    room = most
    for name, tensor in block.tensors.items():
        data = tensor.values.astype(tensor.values.dtype.newbyteorder("<"), copy=False).view("u1")
        head = fetch_pb2.Tensor(
            name=name,
            dtype=tensor.values.dtype.name,
            shape=tensor.shape,
            row_lengths=tensor.row_lengths.tolist(),
        )
        while len(data) > room:
            yield b"".join([*parts, *framed(head, [data[:room]], room), _CONTINUES])
            parts, data, room, head = [], data[room:], most, fetch_pb2.Tensor(name=name)
        parts += framed(head, [data], len(data))
        room -= len(data)
    yield b"".join([*parts, _CONTINUES if block.continues else b""])


def encode_id_rows(rows: list[memoryview]) -> bytes:
    """What `encode_block` gives for a small block of only `input_ids`, copying each row once."""
    lengths, width = list(map(len, rows)), rows[0].itemsize
    head = fetch_pb2.Tensor(
        name="input_ids", dtype=_ID_TYPES[width], shape=(-1,), row_lengths=lengths
    )
    start = fetch_pb2.FetchResponse(rows=len(rows)).SerializeToString()
    return b"".join([start, *framed(head, rows, sum(lengths) * width)])


def decode_block(messages: list[Received]) -> Block:
    """Join a run of messages. The arrays are read-only."""
    pieces: dict[str, list[tuple[fetch_pb2.Tensor, memoryview]]] = {}
    for message in messages:
        for piece in message.tensors:
            pieces.setdefault(piece[0].name, []).append(piece)
    tensors = {name: _decode_tensor(*zip(*run, strict=True)) for name, run in pieces.items()}
    return Block(sum(message.response.rows for message in messages), tensors)


def _decode_tensor(heads: Sequence[fetch_pb2.Tensor], parts: Sequence[memoryview]) -> Tensor:
    data = parts[0] if len(parts) == 1 else b"".join(parts)
    values = np.frombuffer(data, np.dtype(heads[0].dtype).newbyteorder("<"))
    lengths = np.array([length for head in heads for length in head.row_lengths], np.int64)
    return Tensor(values, tuple(heads[0].shape), lengths)


_ID_TYPES = {2: "uint16", 4: "int32"}  # By their bytes.
_CONTINUES = fetch_pb2.FetchResponse(continues=True).SerializeToString()
