"""The messages of Fetch, to protobuf and back."""

from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import Message

from calibfeed.checks import option_names
from calibfeed.v1 import fetch_pb2
from calibfeed.wire.blocks import MESSAGE_BYTES, Block, Tensor
from calibfeed.wire.plan import Plan
from calibfeed.wire.recipes import refuse_unknown_fields

T = TypeVar("T")


def encode_plan(plan: Plan) -> fetch_pb2.Plan:
    return fetch_pb2.Plan(**{name: getattr(plan, name) for name in option_names(Plan)})


def decode_fields(message: Message, kind: type[T]) -> T:
    """The dataclass whose fields have the names of the message's."""
    refuse_unknown_fields(message)
    return kind(**{field.name: value for field, value in message.ListFields()})


def encode_block(block: Block) -> Iterator[bytes]:
    """Serialized FetchResponses: one, unless the block is a single row that is too long for it.

    Protobuf would copy each tensor's data three times, so that field is framed here.
    """
    parts: list[Any] = [fetch_pb2.FetchResponse(rows=block.rows).SerializeToString()]
    room = MESSAGE_BYTES
    for name, tensor in block.tensors.items():
        data = tensor.values.astype(tensor.values.dtype.newbyteorder("<"), copy=False).view("u1")
        head = fetch_pb2.Tensor(
            name=name,
            dtype=tensor.values.dtype.name,
            shape=tensor.shape,
            row_lengths=tensor.row_lengths.tolist(),
        )
        while len(data) > room:
            yield b"".join([*parts, *_framed(head, data[:room]), _CONTINUES])
            parts, data, room, head = [], data[room:], MESSAGE_BYTES, fetch_pb2.Tensor(name=name)
        parts += _framed(head, data)
        room -= len(data)
    yield b"".join([*parts, _CONTINUES if block.continues else b""])


def decode_block(messages: list[fetch_pb2.FetchResponse]) -> Block:
    """Join a run of messages. The arrays are read-only."""
    pieces: dict[str, list[fetch_pb2.Tensor]] = {}
    for message in messages:
        for piece in message.tensors:
            pieces.setdefault(piece.name, []).append(piece)
    tensors = {name: _decode_tensor(run) for name, run in pieces.items()}
    return Block(sum(message.rows for message in messages), tensors)


def _decode_tensor(pieces: list[fetch_pb2.Tensor]) -> Tensor:
    data = b"".join([piece.data for piece in pieces])
    values = np.frombuffer(data, np.dtype(pieces[0].dtype).newbyteorder("<"))
    lengths = np.array([length for piece in pieces for length in piece.row_lengths], np.int64)
    return Tensor(values, tuple(pieces[0].shape), lengths)


_CONTINUES = fetch_pb2.FetchResponse(continues=True).SerializeToString()


def _framed(head: fetch_pb2.Tensor, data: Any) -> list[Any]:
    """The parts of one entry of FetchResponse.tensors."""
    start = head.SerializeToString() + _prefix(fetch_pb2.Tensor.DATA_FIELD_NUMBER, len(data))
    outer = _prefix(fetch_pb2.FetchResponse.TENSORS_FIELD_NUMBER, len(start) + len(data))
    return [outer, start, data]


def _prefix(field: int, length: int) -> bytes:
    """The tag of a length-delimited field numbered below 16, and its length as a varint."""
    prefix = bytearray([field << 3 | 2])
    while length > 0x7F:
        prefix.append(length & 0x7F | 0x80)
        length >>= 7
    prefix.append(length)
    return bytes(prefix)
