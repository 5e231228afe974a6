"""Puts that follow one another closely share a call, and behave as those with a call each."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from calibfeed import Client, InvalidRequest
from calibfeed.live import sender
from harness.live import all_numbers, numbered, open_writer


@pytest.fixture(autouse=True)
def shared_calls(monkeypatch):
    """Makes a writer count as busy however slow the machine is, and lists the calls it shares."""
    made, start = [], sender._SharedCall.__init__
    monkeypatch.setattr(sender, "BUSY_SECONDS", 30)
    monkeypatch.setattr(
        sender._SharedCall, "__init__", lambda call, *rest: made.append(call) or start(call, *rest)
    )
    return made


def put_each(writer, numbers):
    answers = [writer.put(numbered(n, n + 1), key=str(n)) for n in numbers]
    return [(answer.first_row, answer.repeated) for answer in answers]


def test_each_put_of_a_shared_call_gets_its_own_answer(any_client, shared_calls):
    writer = open_writer(any_client)
    assert put_each(writer, [0, 1, 2, 1, 3]) == [
        *((0, False), (1, False), (2, False), (1, True), (3, False))
    ]
    assert put_each(pickle.loads(pickle.dumps(writer)), [4]) == [(4, False)]
    assert len(shared_calls) == 1


def test_a_refused_put_does_not_spoil_the_next(client):
    writer = open_writer(client)
    put_each(writer, [0, 1])
    with pytest.raises(InvalidRequest, match="outside the tokenizer's vocabulary"):
        writer.put(np.array([[2**30]]))
    assert put_each(writer, [2, 3]) == [(2, False), (3, False)]


def test_an_interrupted_put_leaves_its_answer_to_no_other(client, monkeypatch):
    def interrupted(call, message):
        call._waiting.put(message)
        raise KeyboardInterrupt

    writer = open_writer(client)
    put_each(writer, [0, 1])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(sender._SharedCall, "send", interrupted)
        writer.put(numbered(2, 5))
    assert writer.put(numbered(5, 7)).rows == 2


def test_a_put_that_finds_the_call_ended_by_a_pause_is_sent_again(client, monkeypatch):
    monkeypatch.setattr(sender, "_until_a_pause", lambda waiting: (waiting.get() for _ in "ab"))
    assert put_each(open_writer(client), range(7)) == [(n, False) for n in range(7)]


def test_a_pause_ends_the_call_so_that_an_idle_writer_holds_up_no_drain(start_server, monkeypatch):
    server = start_server(drain_seconds=3600)
    writer = open_writer(Client(server.address))
    monkeypatch.setattr(sender, "BUSY_SECONDS", 1)
    while writer._sender._shared is None:
        writer.put(numbered(0, 1))
    assert next(writer._sender._shared._call, "ended") == "ended"
    assert server.stop() == 0


def test_a_busy_writer_goes_on_after_its_client_was_closed_or_its_server_killed(start_server):
    server = start_server()
    writer = open_writer(client := Client(server.address, timeout=120))
    put_each(writer, range(7))
    client.close()
    put_each(writer, range(7, 9))
    server.kill()
    server.start()
    assert put_each(writer, range(8, 10)) == [(8, True), (9, False)]
    assert all_numbers(writer.seal().numpy()) == [[n] for n in range(10)]


def test_a_busy_writer_does_not_hold_up_a_drain(server, start_server):
    other = start_server(cache_dir=server.cache_dir, drain_seconds=3600)
    writer = Client(other.address, timeout=120).writer(open_writer(Client(server.address)).name)
    put_each(writer, range(2))
    with ThreadPoolExecutor() as threads:
        stopped, count = threads.submit(lambda: (other.stop(), other.start())), 2
        while not stopped.done():
            assert put_each(writer, [count])[0][0] == count
            count += 1
    assert stopped.result()[0] == 0


def test_threads_that_share_a_writer_get_their_own_answers(client, shared_calls):
    writer = open_writer(client)
    with ThreadPoolExecutor(4) as threads:
        rows = list(threads.map(lambda count: writer.put(numbered(0, count)).rows, range(1, 25)))
    assert (rows, bool(shared_calls)) == (list(range(1, 25)), True)


def test_a_program_may_end_just_after_its_last_put(server, client):
    name = open_writer(client).name
    code = f"""import calibfeed, calibfeed.live.sender
calibfeed.live.sender.BUSY_SECONDS = 30
writer = calibfeed.Client({server.address!r}).writer({name!r})
for _ in range(6): writer.put([{{"input_ids": [7]}}])
assert writer._sender._shared"""
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=120)
    assert (ended.returncode, ended.stderr, client.dataset(name).num_rows) == (0, b"", 6)
