"""Dynamic passes on a real server, with a clock that says how far away it is."""

import asyncio
import itertools
import types

import pytest

import calibfeed
from calibfeed.loading import transfer
from calibfeed.loading.claim_size import ClaimSize
from harness.shares import dynamic, flat, numbers

ROUND_TRIP = 0.03


@pytest.fixture
def far(monkeypatch):
    """A clock that each call moves on by a round trip. `asked` has the size of each claim."""
    clock, request = types.SimpleNamespace(now=0.0, asked=[]), transfer.Transfer.request

    def delayed(self):
        message = request(self)
        clock.asked.append(message.max_batches)
        clock.now += ROUND_TRIP
        return message

    monkeypatch.setattr(transfer, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(transfer.Transfer, "request", delayed)
    return clock


def work(batches, clock, seconds):
    rows = []
    for batch in batches:
        clock.now += seconds
        rows += numbers([batch])[0]
    return rows


@pytest.mark.parametrize(("seconds", "most"), [(0.0, 16), (0.0045, 6), (0.02, 2), (1.0, 2)])
def test_a_far_group_claims_what_it_gets_through_in_a_round_trip(long, far, seconds, most):
    assert work(long.numpy(**dynamic(batch_size=4)), far, seconds) == list(range(400))
    assert (max(far.asked), far.asked[-1]) == (most, most)
    if not seconds:
        assert far.asked == [2, 2, 4, 8, 16, 16, 16, 16, 16, 16]


def test_an_asynchronous_pass_claims_alike(server, long, far):
    async def read():
        table = await calibfeed.AsyncClient(server.address).dataset(long.id)
        return [batch async for batch in table.numpy(**dynamic(batch_size=10))]

    assert flat(numbers(asyncio.run(read()))) == list(range(400))
    assert far.asked == [2, 2, 4, 8, 16, 16]


def test_prefetch_is_obeyed_at_any_distance(even, far):
    list(even.numpy(**dynamic(prefetch=2)))
    assert set(far.asked) == {3}


def test_a_group_that_turns_slow_goes_back_to_small_claims(long, far):
    batches = iter(long.numpy(**dynamic()))
    work(itertools.islice(batches, 40), far, 0.0)
    work(itertools.islice(batches, 14), far, 0.1)
    assert far.asked == [2, 2, 4, 8, 16, 16, 2, 2, 2]


def test_a_slow_group_leaves_the_rest_to_a_quick_one(long, far):
    options = dynamic(dp_size=2)
    slow = iter(long.numpy(dp_rank=1, **options))
    assert work(itertools.islice(slow, 21), far, 0.05) == list(range(21))
    assert work(long.numpy(dp_rank=0, **options), far, 0.0) == list(range(22, 400))
    assert work(slow, far, 0.05) == [21]


def test_ranks_of_a_group_agree_and_resume_whatever_the_size_of_their_claims(long, far):
    options = dynamic(dp_size=2, batch_size=3)
    loader, other = long.numpy(dp_rank=0, **options), iter(long.numpy(dp_rank=1, **options))
    ours, theirs = [], []
    for batch in itertools.islice(loader, 37):  # This stops inside a claim of 16.
        ours += numbers([batch])[0]
        theirs += work([next(other)], far, 0.0)
    resumed = long.numpy(dp_rank=0, **options)
    resumed.load_state_dict(loader.state_dict())
    ours += work(resumed, far, 0.0)
    theirs += work(other, far, 0.0)
    assert sorted(ours + theirs) == list(range(400))
    assert work(long.numpy(dp_rank=0, **options), far, 1.0) == ours


def after(calls):
    """The next claim after calls of (seconds until the first block, batches, seconds a batch)."""
    size, now = ClaimSize(), 0.0
    for waited, batches, seconds in calls:
        size.asked(now)
        if batches:
            size.answered(now + waited)
        now += waited + batches * seconds
        size.ended(now, batches)
    return size.batches


def test_a_wait_for_the_server_is_not_taken_for_distance():
    assert after([(0.001, 2, 0.015), *[(0.2, 2, 0.015)] * 20]) == 2
    assert after([(30.0, 2, 0.1)] * 20) == 2


def test_a_call_that_brings_fewer_batches_is_judged_by_those():
    quick = [(ROUND_TRIP, 16, 0.0)] * 2
    assert after([*quick, (ROUND_TRIP, 0, 0.0)]) == 16
    assert after([*quick, (ROUND_TRIP, 1, 0.02)]) == 2
