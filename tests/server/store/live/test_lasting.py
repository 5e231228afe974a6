"""A live table among servers that are killed, share a folder, run short or lose files."""

import time

import grpc
import pytest

from calibfeed import CalibfeedError, Client, InvalidRequest, LimitExceeded, Unavailable
from calibfeed.v1 import live_pb2
from harness.dying import dying, kill_during
from harness.jobs import raw_stub
from harness.live import Reading, all_numbers, numbered, open_writer
from harness.server import wait_for
from harness.words import word_tokenizer


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    return word_tokenizer(tmp_path_factory.mktemp("words"))


def test_servers_that_share_a_folder_order_their_puts_and_wake_each_other(server, start_server):
    # With such a heartbeat, only a wake-up can bring the reader its rows.
    other = start_server(cache_dir=server.cache_dir, heartbeat_seconds=3600)
    here, there = Client(server.address), Client(other.address)
    writer = open_writer(here, dedupe=True)
    reading = Reading(there.dataset(writer.name).numpy(layout="strided"))
    for number in range(3):
        writer.put(numbered(number, number + 1), key=str(number))
        assert reading.next() == [number]
    second = there.writer(writer.name)
    assert second.put(numbered(2, 4), key="there").dropped == {"duplicate": 1}
    assert writer.put(numbered(9, 10), key="there").repeated
    assert writer.put(numbered(3, 5)).first_row == 4
    second.seal()
    with pytest.raises(InvalidRequest, match="is sealed"):
        writer.put(numbered(5, 6))  # This server has not seen the seal, and the parts are gone.
    assert reading.rest() == [[3], [4]]
    assert not (server.cache_dir / "live" / "parts" / writer.id).exists()


def test_a_put_whose_answer_was_lost_with_its_server_is_not_added_again(
    start_server, words, tmp_path
):
    server = start_server(env=dying(tmp_path / "hook", "store.live.history", "History.add"))
    writer = open_writer(Client(server.address, timeout=0), tokenizer=words)
    patient = Client(server.address, timeout=120)
    reading = Reading(patient.dataset(writer.name).numpy(layout="strided"))
    writer.put(numbered(0, 2), key="a")
    kill_during(server, tmp_path / "hook", lambda: writer.put(numbered(2, 3), key="b"))
    writer = patient.writer(writer.name)
    assert patient.gc(max_bytes=0).dataset_ids == ()
    assert writer.put(numbered(2, 3), key="b").repeated
    table = writer.seal()
    assert patient.gc(max_bytes=0).dataset_ids == ()
    assert reading.rest() == all_numbers(table.numpy()) == [[0], [1], [2]]


@pytest.mark.parametrize(
    ("module", "function"),
    [
        ("store.live.history", "History.add"),
        ("store.local.cache", "Cache.publish"),
        ("store.live.history", "History.record_seal"),
        ("store.names", "Names.move_all"),
    ],
)
def test_a_seal_that_was_killed_is_finished_by_the_next(
    server, start_server, tmp_path, module, function
):
    writer = open_writer(Client(server.address))
    rows = numbered(0, 2) + numbered(len(function), len(function) + 1)
    writer.put(rows)
    victim = start_server(
        cache_dir=server.cache_dir, env=dying(tmp_path / "hook", module, function)
    )
    kill_during(
        victim, tmp_path / "hook", Client(victim.address, timeout=0).writer(writer.name).seal
    )
    client, expected = Client(victim.address, timeout=120), [[0], [1], [len(function)]]
    assert all_numbers(client.dataset(writer.name).numpy(layout="strided")) == expected
    table = client.writer(writer.name).seal()
    assert (table.names, all_numbers(table.numpy())) == ([writer.name], expected)
    assert not (server.cache_dir / "live" / "parts" / writer.id).exists()


def test_readers_of_a_table_that_nobody_writes_to_get_an_error(server, start_server):
    other = start_server(cache_dir=server.cache_dir, live_idle_seconds=1, heartbeat_seconds=0.05)
    writer = open_writer(Client(server.address))
    writer.put(numbered(0, 3))
    table = Client(other.address).dataset(writer.name)
    for plan in ({"layout": "strided"}, {"layout": "dynamic", "job": writer.name}):
        reading = Reading(table.numpy(batch_size=2, **plan))
        assert reading.next() == [0, 1]
        with pytest.raises(Unavailable, match=r"Nobody has written .* for 1 s .* Its 3 rows stay"):
            reading.next()
    writer.put(numbered(3, 4))
    assert writer.seal().num_rows == 4


def test_each_put_gives_the_readers_their_whole_wait_again(server, start_server):
    """The table is older than the wait when the reader comes, and its last put is not."""
    other = start_server(cache_dir=server.cache_dir, live_idle_seconds=2, heartbeat_seconds=0.05)
    writer = open_writer(Client(server.address))
    time.sleep(2)
    before_the_put = time.time()
    writer.put(numbered(0, 1))
    reading = Reading(Client(other.address).dataset(writer.name).numpy(layout="strided"))
    assert reading.next() == [0]
    with pytest.raises(Unavailable, match="Nobody has written"):
        reading.next()
    assert time.time() >= before_the_put + 2


def test_a_put_that_would_outgrow_the_cache_is_refused_and_loses_nothing(start_server, words):
    client = Client(start_server(cache_size="100KB").address)
    writer, record = open_writer(client, tokenizer=words), {"input_ids": [107] * 2000}
    writer.put([record] * 7)
    with pytest.raises(LimitExceeded, match="--cache-size"):
        writer.put([record] * 7)
    assert writer.seal().num_rows == 7


def test_a_waiting_reader_does_not_hold_up_a_drain(server, start_server):
    other = start_server(cache_dir=server.cache_dir, drain_seconds=3600, heartbeat_seconds=3600)
    writer = open_writer(Client(server.address))
    reading = Reading(Client(other.address).dataset(writer.name).numpy(layout="strided"))
    wait_for(lambda: other.events("fetch"))
    assert other.stop() == 0
    writer.put(numbered(0, 1))
    other.start()
    assert reading.next() == [0]
    writer.seal()


def test_a_put_past_a_limit_is_refused_and_loses_nothing(start_server, words):
    server = start_server(max_table_bytes="100KB", max_named_bytes="150KB", max_put_bytes="70KB")
    client, record = Client(server.address), {"input_ids": [107] * 2000}
    writer, second = open_writer(client, tokenizer=words), open_writer(client, tokenizer=words)
    with pytest.raises(LimitExceeded, match="--max-put-bytes"):
        writer.put([record] * 10)
    writer.put([record] * 7)
    with pytest.raises(LimitExceeded, match="--max-table-bytes"):
        writer.put([record] * 7, key="again")
    assert writer.put([record] * 4, key="again").first_row == 7
    with pytest.raises(LimitExceeded, match="--max-named-bytes"):
        second.put([record] * 8)
    assert writer.seal().num_rows == 11
    client.remove(writer.name)
    assert second.put([record] * 8).rows == 8


@pytest.mark.parametrize("harm", ["lose", "flip a row", "flip the description", "cut"])
def test_a_damaged_part_is_an_error_and_never_a_wrong_row(server, harm):
    client = Client(server.address)
    writer = open_writer(client)
    for number in range(3):
        writer.put(numbered(number, number + 1))
    # A copy, which the server has not seen. It has to read every part.
    live, id = server.cache_dir / "live", writer.id[::-1]
    (live / "parts" / id).mkdir()
    (live / "open" / id).write_bytes((live / "open" / writer.id).read_bytes())
    for path in sorted((live / "parts" / writer.id).iterdir()):
        data = bytearray(path.read_bytes())
        if int(path.name) == 1:
            if harm == "lose":
                continue
            if harm == "cut":
                del data[-100:]
            else:
                data[data.index(b"e\0\0\0e\0\0\0") if harm == "flip a row" else -30] ^= 1
        (live / "parts" / id / path.name).write_bytes(data)
    with pytest.raises(CalibfeedError, match=r"parts/.*01 .* is missing or damaged"):
        list(client.dataset(id).numpy(layout="strided"))
    assert writer.id in {table.id for table in client.datasets()}
    assert client.remove(id) == id


@pytest.mark.parametrize(
    "fields",
    [
        {"lines": b"not json\n"},
        {"lines": b'"text"\n'},
        {"lines": b'[{}, {"input_ids": 3}]\n', "tokens": bytes(8)},
        {"lines": b'[{}, {"input_ids": -1}]\n', "tokens": bytes(8)},
        {"lines": b'[{}, {"input_ids": 1}]\n', "tokens": bytes(7)},
        {"lines": b"\xff\n"},
        {"row_lengths": [3], "tokens": bytes(8)},
        {"row_lengths": [2], "tokens": bytes(8), "lines": b"x"},
        {"key": ""},
        {"live_id": "../tables"},
        {"note": "two\nlines"},
        {"note": "x" * 201},
    ],
)
def test_a_malformed_put_is_refused(server, fields):
    writer = open_writer(Client(server.address))
    request = live_pb2.PutRequest(**{"live_id": writer.id, "key": "k", **fields})
    with raw_stub(server) as stub, pytest.raises(grpc.RpcError) as refusal:
        stub.Put(iter([request]))
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert writer.keys() == set()


def test_a_put_s_note_and_its_cut_are_listed_after_a_restart_and_the_seal(start_server, words):
    server = start_server()
    writer = open_writer(Client(server.address), tokenizer=words, seq_len=4)
    writer.put(numbered(0, 256), key="examined")
    with raw_stub(server) as stub:
        # Only the last needs a worker. The others have one shape, and so share their report.
        for key, note, length in (("a", "first", 4), ("b", "", 4), ("a", "x", 4), ("c", "long", 5)):
            ids = {"row_lengths": [length], "tokens": b"\7\0" * length, "narrow": True}
            stub.Put(iter([live_pb2.PutRequest(live_id=writer.id, key=key, note=note, **ids)]))
    expected = live_pb2.ListPutsResponse(
        keys=["examined", *"abc"], notes={"a": "first", "c": "long"}, cut_keys=["c"]
    )
    for change in (lambda: None, writer.seal):
        change()
        server.stop()
        with raw_stub(server.start()) as stub:
            assert list(stub.ListPuts(live_pb2.ListPutsRequest(live_id=writer.id))) == [expected]
