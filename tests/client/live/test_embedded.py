"""Live tables of a process that names no server."""

import itertools
import subprocess
import sys

import numpy as np
import pytest

from calibfeed import Client, LimitExceeded, Unavailable
from harness.dying import dying
from harness.live import Reading, all_numbers, ids_of, large_puts, numbered, open_writer
from harness.words import word_tokenizer

pytestmark = pytest.mark.slow


@pytest.fixture
def embedded(tmp_path, monkeypatch):
    """Gives the client of a new embedded server that has these variables, and a writer of it."""

    def start(**variables):
        for name, value in {"CALIBFEED_CACHE_DIR": str(tmp_path / "cache"), **variables}.items():
            monkeypatch.setenv(name, value)
        client = Client()
        return client, open_writer(client, "rows", tokenizer=word_tokenizer(tmp_path / "words"))

    return start


def test_two_processes_with_servers_of_their_own_share_a_table(embedded):
    # With such a heartbeat, only a wake-up can bring the reader the other server's rows.
    client, writer = embedded(CALIBFEED_HEARTBEAT_SECONDS="3600")
    table = client.dataset("rows")
    strided = Reading(table.numpy(layout="strided"))
    dynamic = Reading(table.numpy(layout="dynamic", job="pass"))
    writer.put(numbered(0, 1), key="here")
    assert strided.next() == dynamic.next() == [0]
    script = """
import calibfeed
writer = calibfeed.Client().writer("rows")
assert writer.put(["w150"], key="here").repeated
assert writer.put(["w101"]).first_row == 1
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert strided.next() == dynamic.next() == [1]
    writer.put(numbered(2, 3))
    writer.seal()
    assert strided.rest() == dynamic.rest() == [[2]]


def test_a_put_is_stored_once_if_the_server_dies_before_it_answers(embedded, tmp_path):
    client, writer = embedded(**dying(tmp_path / "hook", "store.live.history", "History.add"))
    puts, plan = large_puts(9), {"layout": "strided", "batch_size": 64}
    for put in puts[:7]:
        writer.put(put)
    before = client.dataset("rows").numpy(**plan)
    got = ids_of(itertools.islice(before, 3))

    (tmp_path / "hook" / "armed").touch()
    assert writer.put(puts[7]).repeated  # The client has started another server, and asked again.
    assert writer.put(puts[8]).first_row == 8 * 64
    after = client.dataset("rows").numpy(**plan)
    after.load_state_dict(before.state_dict())
    np.testing.assert_equal(got + ids_of(itertools.islice(after, 6)), puts)
    np.testing.assert_equal(ids_of(writer.seal().numpy(**plan)), puts)


def test_the_size_limit_and_the_idle_error_lose_no_rows(embedded):
    client, writer = embedded(CALIBFEED_MAX_TABLE_BYTES="100KB", CALIBFEED_LIVE_IDLE_SECONDS="0.1")
    writer.put(numbered(0, 3))
    with pytest.raises(LimitExceeded, match="--max-table-bytes"):
        writer.put(large_puts(1)[0])
    reading = Reading(client.dataset("rows").numpy(layout="strided", batch_size=2))
    assert reading.next() == [0, 1]
    with pytest.raises(Unavailable, match=r"Nobody has written .* Its 3 rows stay"):
        reading.next()
    assert all_numbers(writer.seal().numpy()) == [[0], [1], [2]]
