"""What a part that is kept in memory counts as."""

from types import SimpleNamespace

from calibfeed_server.store.live.part_rows import Part
from calibfeed_server.store.live.parts import Put, encode_part


def test_a_small_part_counts_the_description_that_its_body_keeps_alive():
    put = Put("k" * 200, 0.0, {"rows": 1}, table_bytes=6, bare_type="<u2")
    data = encode_part(put, (1).to_bytes(4, "little"), (7).to_bytes(2, "little"))
    table = SimpleNamespace(puts=[put], records_before=[0], terms={"model": {"vocab_size": 10}})
    part = Part(table, 0, memoryview(data)[: put.size])
    assert [row.tolist() for row in part.views("input_ids", [0])] == [[7]]
    assert part.size >= len(data) > 200
