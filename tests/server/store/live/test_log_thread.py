"""How the event loop hands a put to a log's thread."""

import asyncio
import sys
import threading

import pytest

from calibfeed_server.store.live import log_thread


@pytest.fixture
def no_forced_switches():
    """A thread then gets the GIL only while the others block."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(60)
    yield
    sys.setswitchinterval(before)


def test_a_job_has_begun_before_the_loop_goes_on(monkeypatch, no_forced_switches):
    monkeypatch.setattr(log_thread, "_HANDOVER_SECONDS", 60)
    thread, begun = log_thread.LogThread(lambda: None), []

    async def hand_over():
        for number in range(3):
            result = thread.run(lambda: begun.append(None) or True)
            assert len(begun) == number + 1
            assert await result

    asyncio.run(hand_over())


def test_the_loop_goes_on_if_a_job_cannot_begin_yet():
    thread, disk = log_thread.LogThread(lambda: None), threading.Event()

    async def hand_over():
        results = [thread.run(lambda: disk.wait(10)), thread.run(disk.is_set)]
        disk.set()
        return await asyncio.gather(*results)

    assert asyncio.run(hand_over()) == [True, True]
