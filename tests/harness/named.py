"""Checks of names and permanent tables that hold for a cache folder and for replicas alike."""

import asyncio

import pytest

from calibfeed.errors import InvalidRequest, NotFound
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.store.table import TABLE_FILE, TableWriter
from harness.stored import row

A, B, C = ("a" * 32, "b" * 32, "c" * 32)


async def publish_as(cache, id, kind=None, ids=(1, 2, 3)):
    """Publishes a table of one row, with an origin of this `kind` if any."""
    with cache.scratch.folder() as scratch:
        (folder := scratch / "table").mkdir()
        with TableWriter(folder / TABLE_FILE, Settings(), loss_mask=False) as writer:
            writer.append(row(ids))
        origin = {"origin": {"kind": kind}} if kind else {}
        return await cache.publish(folder, {"id": id, "num_rows": 1, **origin})


async def check_name_calls(one, other):
    assert await one.names.lookup("team/v1") is None
    ids = [f"{number:032x}" for number in range(8)]
    creations = (
        cache.names.create("team/v1", id) for cache, id in zip([one, other] * 4, ids, strict=True)
    )
    (winner,) = set(await asyncio.gather(*creations))
    assert winner in ids
    assert await other.expand("team/v1") == winner

    assert not await other.names.move("team/v1", A, B)
    moves = one.names.move("team/v1", winner, A), other.names.move("team/v1", winner, B)
    moved = await asyncio.gather(*moves)
    assert sorted(moved) == [False, True]
    holder = A if moved[0] else B

    await asyncio.gather(*((one, other)[n % 2].names.create(f"n{n}", holder) for n in range(4)))
    assert await other.names.move_all(holder, C) == ["n0", "n1", "n2", "n3", "team/v1"]
    assert await one.names.remove("n0", A) is None
    assert await one.names.remove("n0", C) == await one.names.remove("n1") == C
    assert await other.names.remove_all(C) == ["n2", "n3", "team/v1"]
    with pytest.raises(NotFound, match="No table is named 'n2'"):
        await one.expand("n2")
    with pytest.raises(InvalidRequest, match="could be the start of an id"):
        await one.names.create("beef", A)


async def check_permanence(one, other, kind):
    await publish_as(one, A, kind)
    await publish_as(one, B)
    await publish_as(one, C)
    with pytest.raises(InvalidRequest, match="has other rows"):
        await publish_as(other, B, kind, ids=[4])
    await publish_as(other, C, kind)  # The same rows.
    await one.names.create("for-a-while", A)
    await one.names.remove("for-a-while")
    for cache in (other, one):
        for id in (A, C):
            assert (await cache.pin(id, False)).pinned
        await cache.gc(0)
    for cache in (one, other):
        assert sorted(entry.id for entry in await cache.entries()) == [A, C]
        async with cache.reading(A) as opened:
            assert opened.table.input_ids[0].tolist() == [1, 2, 3]
    await other.remove(A)
    await one.tidy()
    for cache in (one, other):
        with pytest.raises(NotFound, match=f"It was {kind}") as error:
            await cache.describe(A)
        assert "repare" not in str(error.value)
