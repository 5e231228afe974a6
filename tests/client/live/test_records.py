import numpy as np
import pytest
from google.protobuf.message import DecodeError

from calibfeed.contract.wire import framing
from calibfeed.contract.wire.framing import WholePut
from calibfeed.live.records import put_messages
from calibfeed.v1.live_pb2 import PutAtOnceRequest


@pytest.mark.parametrize(
    ("ids", "sent_as"),
    [
        ([[0, 65_535], [32_768, 7]], "<u2"),
        ([[0, 65_536]], "<i4"),
        ([[2**31 - 1, 1]], "<i4"),
        ([[], []], "<u2"),
    ],
)
def test_protobuf_reads_bare_ids_in_the_narrowest_type_that_holds_them(ids, sent_as):
    (piece,) = put_messages("table", "key", np.array(ids, np.int64))
    put = PutAtOnceRequest.FromString(piece).put
    assert (put.live_id, put.key, put.narrow) == ("table", "key", sent_as == "<u2")
    assert list(put.row_lengths) == list(map(len, ids))
    assert put.tokens == np.array(ids, sent_as).tobytes()


@pytest.mark.parametrize("id", [-1, 2**31, 2**32 + 5])
def test_an_id_that_fits_no_such_type_travels_in_a_record_for_the_server_to_refuse(id):
    (piece,) = put_messages("table", "key", np.array([[1, id]]))
    put = PutAtOnceRequest.FromString(piece).put
    assert put.lines and not put.row_lengths


@pytest.mark.parametrize("tokens", [b"", b"ab", bytes(20_000)])
@pytest.mark.parametrize("more", [b"", b"\x0a\x03\x2a\x01c", b"\x10\x01", b"\x0a\x02\x38\x01"])
def test_the_server_reads_a_whole_put_as_protobuf_does(tokens, more):
    """`more` holds other tokens, a field that is not known, or a further field of the put."""
    sent = PutAtOnceRequest(put={"key": "k", "tokens": tokens, "row_lengths": [1]})
    message = sent.SerializeToString() + more
    put, found = WholePut.parse(message)
    put.tokens = bytes(found)
    assert put == PutAtOnceRequest.FromString(message).put


def test_a_whole_put_that_is_cut_off_is_refused():
    (message,) = put_messages("table", "key", np.ones((2, 200), np.int64))
    for size in (1, 2, 5, len(message) - 1):
        with pytest.raises(DecodeError):
            WholePut.parse(message[:size])


def test_endless_numbers_and_countless_fields_are_left_to_protobuf():
    with pytest.raises(ValueError, match="too long"):
        framing._varint(memoryview(b"\xff" * 11), 0)
    with pytest.raises(DecodeError):
        WholePut.parse(b"\xff" * 1000)
    # Were its fields walked here, the tokens would be a view of the message.
    fields = b"\x30\x01" * 50 + b"\x2a\x02ab"
    put, tokens = WholePut.parse(message := bytes([10, len(fields)]) + fields)
    assert (len(put.row_lengths), bytes(tokens), tokens.obj is message) == (50, b"ab", False)
