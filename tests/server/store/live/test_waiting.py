import asyncio

import pytest

from calibfeed_server.store.live import wakeups
from calibfeed_server.store.live.history import History
from calibfeed_server.store.live.parts import Put
from calibfeed_server.store.live.shelves import FolderShelf
from calibfeed_server.store.live.table import LiveTable
from calibfeed_server.store.live.wakeups import PipeWakeups

TERMS = {"name": "rows", "created": 0}


def opened(folder, calls):
    """The table as one server knows it. `calls` gets the names of its calls to the shelf."""

    async def in_thread(work, *arguments):
        calls.append(work.__name__)
        return await asyncio.to_thread(work, *arguments)

    (history := History(FolderShelf(folder), "0" * 32)).begin(TERMS, {})
    return LiveTable(history, TERMS, PipeWakeups(folder), in_thread)


async def put(table, key, rows):
    await table.add(Put(key, 0, {"rows": rows, "rows_read": rows}), [], lambda: None)


async def until_it_has(table, rows):
    while not table.reaches(rows):
        await table.wait(rows, 60)


def test_a_put_wakes_only_the_readers_whose_rows_it_completes(tmp_path):
    async def scenario():
        table = opened(tmp_path, [])
        few, many = (asyncio.create_task(table.wait(rows, 60)) for rows in (2, 5))
        await put(table, "first", 2)
        await put(table, "second", 2)
        assert few.done() and not many.done()
        await table.add(Put(None, 0), [], lambda: None)
        await asyncio.wait_for(many, 30)

    asyncio.run(scenario())


def test_one_look_at_the_shelf_tells_all_readers_of_another_servers_put(tmp_path):
    async def scenario():
        ours, theirs = opened(tmp_path, calls := []), opened(tmp_path, [])
        readers = asyncio.gather(*(until_it_has(ours, 3) for _ in range(10)))
        await put(theirs, "first", 3)
        ours.wake()
        await asyncio.wait_for(readers, 30)
        assert calls == ["since"]

    asyncio.run(scenario())


def test_many_puts_at_once_through_two_servers_each_get_one_part_and_leave_no_draft(tmp_path):
    async def scenario():
        tables = opened(tmp_path, calls := []), opened(tmp_path, [])
        await asyncio.gather(*(put(tables[n % 2], str(n), 1) for n in range(20)))
        await asyncio.gather(*(table.refresh() for table in tables))
        assert tables[0].numbers == tables[1].numbers
        assert sorted(map(int, tables[0].numbers)) == list(range(20))
        assert calls.count("prepare") == 8  # The first two are written during their turns.

    asyncio.run(scenario())
    parts = tmp_path / "live" / "parts" / ("0" * 32)
    names = (path.name for path in parts.iterdir() if path.suffix not in (".log", ".open"))
    assert sorted(names) == [f"{n:012}" for n in range(20)]


def test_neither_writer_nor_readers_wait_for_the_news_to_reach_other_servers(tmp_path, monkeypatch):
    async def scenario():
        table, begun, never = opened(tmp_path, []), [], asyncio.Event()
        monkeypatch.setattr(PipeWakeups, "announce", lambda _, id: begun.append(id) or never.wait())
        await asyncio.wait_for(asyncio.gather(table.wait(1, 60), put(table, "first", 1)), 30)
        assert table.num_rows == 1 and begun == [table.id]

    asyncio.run(scenario())


def test_all_readers_hear_of_a_put_whose_caller_left_while_it_was_stored(tmp_path):
    async def scenario():
        ours, theirs = opened(tmp_path, calls := []), opened(tmp_path, [])
        (listening := PipeWakeups(tmp_path)).listen(lambda id: id and theirs.wake())
        readers = asyncio.gather(until_it_has(ours, 1), until_it_has(theirs, 1))
        putting = asyncio.create_task(put(ours, "first", 1))
        for _ in range(2):  # The put starts a task, and that a thread.
            await asyncio.sleep(0)
        assert calls == ["add"] and not ours.num_rows
        putting.cancel()
        await asyncio.wait_for(readers, 30)
        listening.close()
        assert putting.cancelled() and ours.num_rows == theirs.num_rows == 1

    asyncio.run(scenario())


def test_a_server_that_starts_to_listen_between_two_quick_puts_hears_of_the_second(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(wakeups, "LISTED_SECONDS", 0.3)

    async def scenario():
        ours, theirs = opened(tmp_path, []), opened(tmp_path, [])
        await put(ours, "first", 1)
        await asyncio.sleep(0)  # The put is announced, to nobody.
        (listening := PipeWakeups(tmp_path)).listen(lambda id: theirs.wake())
        await theirs.refresh()
        await put(ours, "second", 1)
        await asyncio.wait_for(until_it_has(theirs, 2), 30)
        await put(ours, "third", 1)  # By now it is known.
        await asyncio.wait_for(until_it_has(theirs, 3), 30)
        listening.close()

    asyncio.run(scenario())


def test_an_error_after_a_put_is_stored_is_logged_and_holds_up_no_reader(tmp_path, caplog):
    class Stubborn:
        """A draft whose hidden file cannot be removed."""

        def __init__(self, draft):
            self.data, self.place = draft.data, draft.place

        def discard(self):
            raise OSError("The disk has failed.")

    async def scenario():
        table = opened(tmp_path, [])
        real = table.history.draft
        table.history.draft = lambda data: Stubborn(real(data))
        await asyncio.wait_for(asyncio.gather(table.wait(1, 60), put(table, "first", 1)), 30)
        assert table.num_rows == 1

    asyncio.run(scenario())
    assert "The disk has failed." in caplog.text


def test_a_disk_s_error_is_not_taken_for_the_removal_of_the_table(tmp_path):
    async def scenario():
        table, terms = opened(tmp_path, []), tmp_path / "live" / "open" / ("0" * 32)
        await put(table, "first", 1)
        kept = terms.rename(tmp_path / "terms")
        terms.symlink_to(terms)  # Looking at it now fails, with ELOOP.
        with pytest.raises(OSError, match="symbolic links"):
            await put(table, "second", 1)
        kept.rename(terms)
        again = opened(tmp_path, [])
        await again.refresh()
        assert again.numbers["first"] == 0

    asyncio.run(scenario())
