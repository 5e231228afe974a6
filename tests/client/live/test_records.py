import numpy as np
import pytest

from calibfeed.contract.wire.framing import serialized_whole_put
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
    put = PutAtOnceRequest.FromString(serialized_whole_put(piece)).put
    assert (put.live_id, put.key, put.narrow) == ("table", "key", sent_as == "<u2")
    assert list(put.row_lengths) == list(map(len, ids))
    assert put.tokens == np.array(ids, sent_as).tobytes()


@pytest.mark.parametrize("id", [-1, 2**31, 2**32 + 5])
def test_an_id_that_fits_no_such_type_travels_in_a_record_for_the_server_to_refuse(id):
    (piece,) = put_messages("table", "key", np.array([[1, id]]))
    put = PutAtOnceRequest.FromString(serialized_whole_put(piece)).put
    assert put.lines and not put.row_lengths
