"""Fetch as a caller in any language sees it: the generated stub, and nothing of our client."""

import random
import struct

import grpc
import numpy as np
import pytest

from calibfeed import InvalidRequest, LimitExceeded, NotFound
from calibfeed.contract.plan import ORDERS, STATIC_LAYOUTS, TAILS
from calibfeed.contract.wire.batches import decode_block, encode_block, encode_id_rows
from calibfeed.contract.wire.blocks import Block, Tensor
from calibfeed.contract.wire.framing import Received
from calibfeed.contract.wire.status import verdict
from calibfeed.v1 import fetch_pb2, rows_pb2
from harness.jobs import raw_stub
from harness.server import wait_for
from harness.shares import dynamic, flat, numbered_rows, prepare

ROWS = numbered_rows([3, 1, 4, 1, 5, 9, 2, 6, 5, 3])


@pytest.fixture(scope="module")
def table(server):
    return prepare(server, ROWS)


@pytest.fixture(scope="module")
def stub(server):
    with raw_stub(server) as stub:
        yield stub


def fetch(stub, request=None, **fields):
    try:
        return list(stub.Fetch(request or fetch_pb2.FetchRequest(**fields)))
    except grpc.RpcError as error:
        raise verdict(error) or error from None


def ids(messages):
    data = b"".join(t.data for m in messages for t in m.tensors if t.name == "input_ids")
    return [value for (value,) in struct.iter_unpack("<H", data)]


def test_an_id_alone_gives_the_table_as_little_endian_buffers_in_one_message(stub, table):
    (message,) = fetch(stub, dataset_id=table.id[:10])
    (tensor,) = message.tensors
    assert (message.rows, tensor.name, tensor.dtype) == (10, "input_ids", "uint16")
    assert (tensor.shape, tensor.row_lengths) == ([-1], list(map(len, ROWS)))
    assert ids([message]) == flat(ROWS)


def test_a_position_and_a_limit_choose_batches(stub, table):
    asked = {"dataset_id": table.id, "plan": {"batch_size": 3}}
    assert ids(fetch(stub, **asked, position={"step": 1}, max_batches=2)) == flat(ROWS[3:9])
    assert fetch(stub, **asked, position={"step": 2**63 - 1}) == []


@pytest.mark.parametrize(
    ("fields", "kind", "text"),
    [
        ({"digest": "0" * 64}, NotFound, "digest"),
        ({"plan": {"dp_rank": 2, "dp_size": 2}}, InvalidRequest, "dp_rank must be below"),
        ({"plan": {"layout": "stride"}}, InvalidRequest, "Did you mean 'strided'"),
        ({"plan": {"batch_size": 0}}, InvalidRequest, "batch_size must be at least 1"),
        ({"plan": {"dp_size": 11}}, InvalidRequest, "A share would be empty"),
        ({"plan": {"batch_size": 65537}}, LimitExceeded, "--max-batch-size"),
        ({"plan": dynamic()}, InvalidRequest, "max_batches"),
        ({"position": {"row_offset": 1}}, InvalidRequest, "strided"),
        ({"extra_tensors": ["labels"]}, InvalidRequest, "extra_tensors"),
    ],
)
def test_the_server_checks_requests_itself(stub, table, fields, kind, text):
    with pytest.raises(kind, match=text):
        fetch(stub, dataset_id=table.id, **fields)


@pytest.mark.parametrize("part", [None, "plan", "position"])
def test_an_option_of_a_newer_client_is_refused(stub, table, part):
    request = fetch_pb2.FetchRequest(dataset_id=table.id)
    (getattr(request, part) if part else request).MergeFromString(b"\xf8\x07\x01")
    with pytest.raises(InvalidRequest, match="Upgrade the server"):
        fetch(stub, request)


def odd_request(rng, table):
    def pick(usual, odd):
        return rng.choice(odd if rng.random() < 0.08 else usual)

    def number(*usual):
        return pick(usual, [0, 9, 10, 11, 1025, 65536, 2**31, 2**63 - 1, 2**63, 2**64 - 1])

    def word(*usual):
        return pick(usual, ["", " ", "\0", "../..", "%s{0}", "'; --", "\u202e", "é" * 5000])

    plan = {
        "batch_size": number(1, 2, 3),
        "dp_rank": number(0, 0, 1),
        "dp_size": number(2, 3),
        "layout": word(*STATIC_LAYOUTS, "dynamic"),
        "tail": word("uneven", *TAILS),
        "order": word(*ORDERS),
        "job": word(f"fuzz-{rng.randrange(20)}"),
        "task": word("a", "b"),
    }
    return fetch_pb2.FetchRequest(
        dataset_id=word(table.id),
        digest=word(table.digest),
        plan={name: value for name, value in plan.items() if rng.random() < 0.9},
        position={"epoch": number(0, 1), "step": number(0, 0, 1), "row_offset": number(0)},
        max_batches=number(0, 1, 5),
        extra_tensors=[word("row_id", "is_repeat", "segments") for _ in range(rng.randrange(3))],
        job_token=word(""),
        summarize=rng.random() < 0.5,
    )


def test_fuzzed_fields_end_in_true_rows_or_a_typed_refusal(stub, table):
    rng, served, refused = random.Random(0), 0, set()
    for _ in range(600):
        try:
            messages = fetch(stub, odd_request(rng, table))
        except (InvalidRequest, NotFound, LimitExceeded) as error:
            refused.add(type(error))
            continue
        tokens = iter(ids(messages))
        for length in flat(m.tensors[0].row_lengths for m in messages if m.tensors):
            assert [next(tokens) for _ in range(length)] in ROWS
            served += 1
    assert served > 200
    assert len(refused) == 3


def test_tensors_of_any_type_and_shape_span_small_messages():
    pixels = np.random.default_rng(0).random(2 * 3 * 700 * 300, np.float32)
    tensors = {
        "pixel_values": Tensor(pixels, (-1, 3, -1, 300), np.array([2, 700])),
        "nothing": Tensor(np.empty(0, np.int8), (-1,), np.array([0])),
        "row_id": Tensor.of_scalars(np.array([7], ">i8")),
    }
    messages = list(encode_block(Block(1, tensors)))
    assert len(pixels.tobytes()) > 4 * 2**20 > 2**20 > max(map(len, messages))
    parsed = [fetch_pb2.FetchResponse.FromString(message) for message in messages]
    assert [message.continues for message in parsed] == [True] * (len(parsed) - 1) + [False]
    block = decode_block(list(map(Received.parse, messages)))
    assert (block.rows, list(block.tensors)) == (1, list(tensors))
    for sent, received in zip(tensors.values(), block.tensors.values(), strict=True):
        assert (sent.shape, sent.values.dtype.name) == (received.shape, received.values.dtype.name)
        assert np.array_equal(sent.values, received.values)
        assert np.array_equal(sent.row_lengths, received.row_lengths)


@pytest.mark.parametrize("kind", [np.uint16, np.int32])
def test_rows_of_only_ids_make_the_message_that_their_block_would(kind):
    rows = [np.arange(length, dtype=kind) + 65_000 for length in (3, 1, 400)]
    ids = Tensor(np.concatenate(rows), (-1,), np.array([3, 1, 400]))
    expected = list(encode_block(Block(3, {"input_ids": ids})))
    assert [encode_id_rows([row.data for row in rows])] == expected


def test_our_parser_reads_what_protobuf_writes_and_passes_over_later_fields():
    rng = random.Random(0)
    # Fields 90 to 93, one of each wire type.
    unknown = (
        b"\xd0\x05\x96\x01" + b"\xd9\x05" + bytes(8) + b"\xe2\x05\x02ab" + b"\xed\x05" + bytes(4)
    )
    for _ in range(100):
        sizes = rng.choices([0, 1, 127, 128, 70_000], k=rng.randrange(4))
        heads = [fetch_pb2.Tensor(name=f"t{n}", shape=[-1, n], row_lengths=[n]) for n in sizes]
        sent = fetch_pb2.FetchResponse(rows=rng.getrandbits(64), job_token="é", tensors=heads)
        for tensor, size in zip(sent.tensors, sizes, strict=True):
            tensor.data = rng.randbytes(size)
            tensor.MergeFromString(unknown)
        received = Received.parse(unknown + sent.SerializeToString())
        assert (received.response.rows, received.response.job_token) == (sent.rows, "é")
        for (head, data), tensor in zip(received.tensors, sent.tensors, strict=True):
            head.data = bytes(data)
            assert head == tensor


def test_logs_name_job_rank_and_data_set(server, stub, table):
    fetch(stub, dataset_id=table.id[:10], plan={"job": "logged", "dp_rank": 1, "dp_size": 2})
    (entry,) = (event for event in server.events("fetch") if event["job"] == "logged")
    assert (entry["dataset"], entry["dp_rank"], entry["dp_size"]) == (table.id, 1, 2)


def test_limits_on_streams_and_jobs_name_their_flags_and_free_up(server, start_server):
    table = prepare(server, numbered_rows([2048] * 4))
    limited = start_server(cache_dir=server.cache_dir, max_streams=1, max_jobs=1)
    small = {"dataset_id": table.id}
    endless = {**small, "plan": {"batch_size": 65536, "tail": "pad"}}

    def served():
        try:
            return fetch(stub, **small)
        except LimitExceeded:
            return None

    with raw_stub(limited) as stub:
        stalled = stub.Fetch(fetch_pb2.FetchRequest(**endless))
        next(stalled)
        with pytest.raises(LimitExceeded, match="--max-streams"):
            fetch(stub, **small)
        with pytest.raises(grpc.RpcError, match="--max-streams"):
            next(stub.ReadRows(rows_pb2.ReadRowsRequest(**small)))
        stalled.cancel()
        wait_for(served)
        with pytest.raises(LimitExceeded, match="--max-jobs"):
            for _ in range(2):
                fetch(stub, **small, plan=dynamic(), max_batches=1)
