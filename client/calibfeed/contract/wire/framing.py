"""The data of tensors, uploads and puts, framed by hand: protobuf would copy it five times."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from calibfeed.v1 import dataset_pb2, fetch_pb2, live_pb2

_TENSORS = fetch_pb2.FetchResponse.TENSORS_FIELD_NUMBER
_DATA = fetch_pb2.Tensor.DATA_FIELD_NUMBER
_UPLOADED = dataset_pb2.UploadRequest.DATA_FIELD_NUMBER
_PUT_TOKENS = live_pb2.PutRequest.TOKENS_FIELD_NUMBER
_WHOLE_PUT = live_pb2.PutAtOnceRequest.PUT_FIELD_NUMBER

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_LONGEST_PREFIX = 6  # A tag, and a length of 32 bits.
_LONGEST_VARINT_BITS = 70
# A caller's message with more fields is left to protobuf, which is far faster over many.
_MOST_PUT_FIELDS = 16


def framed(head: fetch_pb2.Tensor, pieces: list[Any], size: int) -> list[Any]:
    """The parts of one entry of FetchResponse.tensors, whose data are `size` bytes in `pieces`."""
    start = head.SerializeToString() + _prefix(_DATA, size)
    return [_prefix(_TENSORS, len(start) + size), start, *pieces]


def serialized_upload(piece: dataset_pb2.UploadRequest | bytes) -> bytes:
    """A message of an Upload. Bytes stand for one that has only `data`."""
    if isinstance(piece, bytes):
        return _prefix(_UPLOADED, len(piece)) + piece
    return piece.SerializeToString()


class UploadPiece(NamedTuple):
    """A message of an Upload, as the server reads it. `data` stands in for that of `request`."""

    request: dataset_pb2.UploadRequest
    data: memoryview

    @classmethod
    def parse(cls, message: bytes) -> "UploadPiece":
        """Leaves the data where it arrived, if the message holds nothing else."""
        view = memoryview(message)
        with contextlib.suppress(IndexError):
            length, start = _varint(view[:_LONGEST_PREFIX], 1)
            if view[0] == _UPLOADED << 3 | _DELIMITED and start + length == len(view):
                return cls(dataset_pb2.UploadRequest(), view[start:])
        request = dataset_pb2.UploadRequest.FromString(message)
        return cls(request, memoryview(request.data))


def serialized_put(head: live_pb2.PutRequest, tokens: memoryview, *, whole: bool) -> bytes:
    """A piece of a put, which has these tokens beside the fields of `head`.

    If it is the `whole` put, this gives the request of PutAtOnce or PutEach that holds it.
    """
    start = head.SerializeToString() + _prefix(_PUT_TOKENS, len(tokens))
    around = _prefix(_WHOLE_PUT, len(start) + len(tokens)) if whole else b""
    return b"".join([around, start, tokens])


class WholePut(NamedTuple):
    """A request of PutAtOnce or PutEach, as the server reads it. `put` lacks its `tokens`."""

    put: live_pb2.PutRequest
    tokens: memoryview

    @classmethod
    def parse(cls, message: bytes) -> "WholePut":
        """Leaves the tokens where they arrived, if the message holds only the put."""
        with contextlib.suppress(IndexError, KeyError, ValueError):
            others, [put] = _without(memoryview(message), _WHOLE_PUT, _MOST_PUT_FIELDS)
            rest, [tokens] = _without(put, _PUT_TOKENS, _MOST_PUT_FIELDS)
            if not others:
                return cls(live_pb2.PutRequest.FromString(rest), tokens)
        request = live_pb2.PutAtOnceRequest.FromString(message).put
        return cls(request, memoryview(request.tokens))


def _prefix(field: int, length: int) -> bytes:
    """The tag of a length-delimited field numbered below 16, and its length as a varint."""
    prefix = bytearray([field << 3 | _DELIMITED])
    while length > 0x7F:
        prefix.append(length & 0x7F | 0x80)
        length >>= 7
    prefix.append(length)
    return bytes(prefix)


@dataclass(frozen=True, slots=True)
class Received:
    """A response. Each tensor's data stays where it arrived, and protobuf parses all else."""

    response: fetch_pb2.FetchResponse
    tensors: list[tuple[fetch_pb2.Tensor, memoryview]]

    @classmethod
    def parse(cls, message: bytes) -> "Received":
        rest, entries = _without(memoryview(message), _TENSORS)
        tensors = []
        for entry in entries:
            head, data = _without(entry, _DATA)
            tensors.append((fetch_pb2.Tensor.FromString(head), data[-1] if data else entry[:0]))
        return cls(fetch_pb2.FetchResponse.FromString(rest), tensors)


def _without(
    message: memoryview, field: int, most_fields: float = math.inf
) -> tuple[bytes, list[memoryview]]:
    """The message without a length-delimited field, and that field's values."""
    rest: list[memoryview] = []
    values: list[memoryview] = []
    end = 0
    while (start := end) < len(message):
        if len(rest) + len(values) >= most_fields:
            raise ValueError("The message has too many fields.")
        tag, value = _varint(message, start)
        if tag & 7 == _DELIMITED:
            length, value = _varint(message, value)
            end = value + length
        elif tag & 7 == _VARINT:
            _, end = _varint(message, value)
        else:
            end = value + _FIXED_BYTES[tag & 7]
        if end > len(message):
            raise ValueError("The message is cut off.")
        if tag == field << 3 | _DELIMITED:
            values.append(message[value:end])
        else:
            rest.append(message[start:end])
    return b"".join(rest), values


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    if message[at] <= 0x7F:  # Most are tags and short lengths.
        return message[at], at + 1
    number = shift = 0
    while message[at] > 0x7F:
        number |= (message[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if shift == _LONGEST_VARINT_BITS:
            raise ValueError("A number in the message is too long.")
    return number | message[at] << shift, at + 1
