"""The file of one put."""

import json
import zlib

import pytest

from calibfeed_server.store.live.parts import Put, checksum_of, encode_part, read_body, read_part


@pytest.mark.parametrize(
    ("bare_type", "report"),
    [("<u2", {"rows": 1, "note": 'é "😀" \\'}), ("", {"rows": 1, "first_bad_row": "Half: \ud83d"})],
    ids=["bare ids", "from a worker"],
)
def test_a_put_s_text_and_pieces_are_read_back_as_they_were(bare_type, report):
    pieces = b"one", memoryview(b"other")
    checksum = checksum_of(*pieces)
    assert checksum == zlib.crc32(b"oneother")
    put = Put("clé 鍵", 1.7e9 + 0.1, report, table_bytes=8, checksum=checksum, bare_type=bare_type)
    data = encode_part(put, *pieces)
    assert read_part(lambda last: data, "part") == put
    assert read_body(lambda last: data, put) == b"oneother"
    assert json.loads(put.as_json(put.report).decode()) == report
