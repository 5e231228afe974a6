import asyncio

import pytest

from calibfeed.errors import LimitExceeded
from calibfeed_server.builds.fair_queue import FairQueue, NoRoom
from calibfeed_server.runtime.settings import Settings


def order_of(callers, *, leave=(), **settings):
    """All queue behind the first; those at the positions in `leave` give up while they wait."""

    async def scenario():
        turns, order, go = FairQueue(Settings(workers=1, **settings)), [], asyncio.Event()

        async def build(caller):
            async with turns.take(caller, lambda: None):
                await go.wait()
                order.append(caller)

        tasks = [asyncio.create_task(build(caller)) for caller in callers]
        await asyncio.sleep(0)
        for position in leave:
            tasks.pop(position).cancel()
        go.set()
        await asyncio.gather(*tasks)
        return "".join(order)

    return asyncio.run(scenario())


def test_a_caller_with_many_builds_takes_turns_with_the_others():
    assert order_of("aaaabbc") == "aabcaba"


def test_single_builds_run_in_order_of_arrival():
    assert order_of("dcba") == "dcba"


@pytest.mark.parametrize("position", [0, 1])
def test_one_who_leaves_gives_up_the_place(position):
    assert order_of("abc", leave=[position]) == ("bc", "ac")[position]


def test_a_full_queue_names_the_flag():
    assert order_of("abc", max_queued_builds=2) == "abc"
    with pytest.raises(LimitExceeded, match="--max-queued-builds"):
        order_of("abcd", max_queued_builds=2)


def test_large_builds_have_places_of_their_own():
    async def scenario():
        queue, queued = FairQueue(Settings(workers=1)), []

        async def wait(name, large=False):
            async with queue.take(name, lambda: queued.append(name), large=large):
                pass

        async with queue.take("a", pytest.fail) as first:
            queue.grow(first, long=True)
            async with queue.take("b", pytest.fail) as second:
                later = [asyncio.create_task(wait("large", large=True))]
                await asyncio.sleep(0)
                queue.grow(second, long=True)  # It is in the way of no small build.
                later.append(asyncio.create_task(wait("small")))
                await asyncio.sleep(0)
                queue.grow(second, long=False)
                with pytest.raises(NoRoom):
                    queue.grow(second, long=True)
            await later[1]
            assert not later[0].done()
        await later[0]
        return queued

    assert asyncio.run(scenario()) == ["large", "small"]
