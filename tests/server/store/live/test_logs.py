"""Puts in logs, among other servers, full disks and power cuts. Each `History` is one server's."""

import asyncio
import errno
import itertools
import os
import random
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from fcntl import F_GETFL, fcntl

import psutil
import pytest

from calibfeed import CalibfeedError, Client, InvalidRequest, NotFound
from calibfeed_server.store.live import logs, parts
from calibfeed_server.store.live.durable_writes import BLOCK_BYTES
from calibfeed_server.store.live.history import History
from calibfeed_server.store.live.parts import Put, encode_part
from calibfeed_server.store.live.shelves import FolderShelf
from calibfeed_server.store.live.table import LiveTable
from calibfeed_server.store.live.wakeups import PipeWakeups
from harness.live import Reading, all_numbers, numbered, open_writer
from harness.server import wait_for

ID = "a" * 32
FIRST = logs.PUTS_BEFORE_A_LOG  # The number of the first put that one server logs.


def part_of(key, repeats=50):
    body = key.encode() * repeats
    report = {"rows": 1, "rows_read": 1}
    return Put(key, 0.0, report, table_bytes=len(body), checksum=zlib.crc32(body)), body


async def add_to(table, key):
    put, body = part_of(key)
    return await table.add(put, [body], lambda: None)


class Server:
    """Adds puts as a live table does: at the next number that it knows of, until one is free."""

    def __init__(self, root):
        self.history = History(FolderShelf(root), ID)
        self.puts = self.history.since(0).puts

    def keys(self):
        self.puts += self.history.since(len(self.puts)).puts
        for number, put in enumerate(self.puts):
            assert bytes(self.history.body(number, put)).startswith(put.key.encode())
        return [put.key for put in self.puts]

    def put(self, *keys, repeats=50):
        for key in keys:
            put, body = part_of(key, repeats)
            draft = self.history.draft(encode_part(put, body))
            while put not in self.puts:
                if self.history.add(len(self.puts), draft):
                    self.puts.append(put)
                else:
                    self.puts += self.history.since(len(self.puts)).puts
            draft.discard()
        return self


@pytest.fixture
def folder(tmp_path):
    History(FolderShelf(tmp_path), ID).begin({}, {})
    return tmp_path / "live" / "parts" / ID


@pytest.fixture
def start(tmp_path, folder):
    return lambda: Server(tmp_path)


def keys(count, prefix="k"):
    return [f"{prefix}{number}." for number in range(count)]


def log_numbers(folder):
    return sorted(int(path.stem) for path in folder.glob("*.log"))


def open_files(folder):
    return [file for file in psutil.Process().open_files() if file.path.startswith(str(folder))]


@pytest.fixture
def before_link(monkeypatch):
    """Runs `action` once, when an entry has been written and is about to win this number."""
    real = os.link

    def arm(number, action):
        def link(source, target):
            if source.endswith(".open") and target.endswith(parts.file_name(number)):
                monkeypatch.setattr(os, "link", real)
                action(lambda: real(source, target))
            real(source, target)

        monkeypatch.setattr(os, "link", link)

    yield arm
    assert os.link is real, "No entry was about to win that number."


def failing(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


def test_a_log_begins_after_a_few_puts_and_ends_when_full_or_at_a_large_one(
    start, folder, monkeypatch
):
    monkeypatch.setattr(logs, "MOST_ENTRIES", 3)
    behind = start().put("first")
    busy = start().put(*keys(9)).put("large", repeats=logs.MOST_LOGGED_BYTES // 5)
    busy.put(*keys(5, "later"))
    assert log_numbers(folder) == [1 + FIRST, 4 + FIRST, 11 + FIRST]
    expected = ["first", *keys(9), "large", *keys(5, "later")]
    assert busy.keys() == behind.keys() == start().keys() == expected


def syncs_of_puts(server, monkeypatch, count=1):
    """The paths that further puts write with O_SYNC or sync, in order."""
    synced, paths, real_open, real_pwrite = [], {}, os.open, os.pwrite

    def opened(path, *rest):
        paths[file := real_open(path, *rest)] = str(path)
        return file

    def written(file, *rest):
        synced.extend([paths[file]] * (fcntl(file, F_GETFL) & os.O_SYNC == os.O_SYNC))
        return real_pwrite(file, *rest)

    monkeypatch.setattr(os, "open", opened)
    monkeypatch.setattr(os, "pwrite", written)
    monkeypatch.setattr(os, "fsync", lambda file: synced.append(paths[file]))
    server.put(*keys(count, "more"))
    return synced


def test_a_logged_put_takes_one_sync(start, monkeypatch):
    synced = syncs_of_puts(start().put(*keys(FIRST + 1)), monkeypatch, 3)
    assert [path.endswith(".log") for path in synced] == [True] * 3


def test_a_put_with_a_file_of_its_own_syncs_that_file_and_then_its_folder(
    start, folder, monkeypatch
):
    file, last = syncs_of_puts(start().put("first"), monkeypatch)
    assert os.path.dirname(file) == last == str(folder)


@pytest.mark.parametrize("lost", [[9], [7, 8, 9], [6], [5, 7, 9]])
@pytest.mark.parametrize("first", ["a new server", "a writer that lived on"])
def test_puts_whose_parts_a_power_cut_took_are_all_there(start, folder, lost, first):
    busy = start().put(*keys(FIRST + 1))
    other = start()
    busy.put(*keys(10)[FIRST + 1 :])
    for number in lost:
        (folder / parts.file_name(number)).unlink()
    (start() if first == "a new server" else other).put("next")
    assert start().keys() == [*keys(10), "next"]


@pytest.mark.parametrize("harm", ["cut in the header", "cut", "zeros", "zeros in the rows"])
def test_an_entry_that_a_power_cut_tore_was_never_put(start, folder, harm):
    busy, log = start().put(*keys(7)), folder / f"{parts.file_name(FIRST)}.log"
    whole = log.read_bytes()
    busy.put("torn")
    (folder / parts.file_name(7)).unlink()
    entry = log.read_bytes()[len(whole) :].rstrip(b"\0")
    torn = {
        "cut in the header": entry[:5],
        "cut": entry[:-1],
        "zeros": bytes(len(entry)),
        "zeros in the rows": entry[:20] + bytes(9) + entry[29:],
    }
    log.write_bytes(whole + torn[harm])
    assert start().put("next").keys() == start().keys() == [*keys(7), "next"]


@pytest.mark.parametrize("harm", ["lose", "cut", "flip a header", "flip a description"])
def test_a_damaged_log_is_an_error_that_names_it(start, folder, harm):
    start().put(*keys(7))
    data = bytearray((log := folder / f"{parts.file_name(FIRST)}.log").read_bytes().rstrip(b"\0"))
    if harm == "lose":
        log.unlink()
    else:
        data[0 if "header" in harm else -30] ^= 1
        log.write_bytes(data[:-1] if harm == "cut" else data)
    with pytest.raises(CalibfeedError, match=rf"{log.name} .* is missing or damaged"):
        start()


def test_damaged_rows_in_a_log_are_not_given_out(start, folder):
    start().put(*keys(7))
    log = folder / f"{parts.file_name(FIRST)}.log"
    log.write_bytes(log.read_bytes().replace(b"k5.k5.", b"k5.k6.", 1))
    new = start()
    assert new.history.body(5, new.puts[5]) is None
    assert log.name in str(new.history.damaged(5))


def test_a_server_that_knows_no_logs_refuses_their_parts(start, monkeypatch):
    start().put(*keys(7))
    refuse = parts.refuse_newer
    monkeypatch.setattr(parts, "refuse_newer", lambda version, name, *_: refuse(version, name, 1))
    with pytest.raises(InvalidRequest, match=r"format version 2.* Upgrade the server"):
        start()


@pytest.mark.parametrize("count", [FIRST, 7], ids=["a log's first", "a later one"])
def test_a_put_that_a_full_disk_refused_does_not_appear_later(start, before_link, count):
    busy = start().put(*keys(count))
    before_link(count, failing(errno.ENOSPC))
    with pytest.raises(OSError, match="No space"):
        busy.put("refused")
    assert start().keys() == keys(count)
    assert busy.put(*keys(6, "n")).keys() == start().keys() == [*keys(count), *keys(6, "n")]


@pytest.mark.parametrize("room", [0, 100, BLOCK_BYTES, 2 * BLOCK_BYTES - 1])
def test_an_entry_that_the_disk_took_only_in_part_is_taken_back(start, folder, monkeypatch, room):
    """With the most room, all but the last zero behind the put is written."""
    busy, log = start().put(*keys(7)), folder / f"{parts.file_name(FIRST)}.log"
    before, real = log.read_bytes(), os.pwrite

    def fill_the_disk(file, data, at):
        with log.open("ab") as same:
            same.write(data[:room])
        monkeypatch.setattr(os, "pwrite", real)
        failing(errno.ENOSPC)()

    monkeypatch.setattr(os, "pwrite", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        busy.put("refused", repeats=BLOCK_BYTES // 6)
    assert log.read_bytes() == before
    assert busy.put("next").keys() == start().keys() == [*keys(7), "next"]


@pytest.mark.parametrize("refusing", ["open", "pwrite"])
def test_a_file_system_that_refuses_direct_writes_gets_the_same_log(
    start, folder, monkeypatch, refusing
):
    real_open, real_pwrite, refused = os.open, os.pwrite, []

    try:
        os.close(os.open(folder.parents[1] / "open" / ID, os.O_RDONLY | os.O_DIRECT))
    except (AttributeError, OSError):
        pytest.skip("Every test here is on such a file system.")

    def refuse(flags):
        if flags & os.O_DIRECT:
            refused.append(flags)
            failing(errno.EINVAL)()

    stand_ins = {
        "open": lambda path, flags, *rest: refuse(flags) or real_open(path, flags, *rest),
        "pwrite": lambda file, *rest: refuse(fcntl(file, F_GETFL)) or real_pwrite(file, *rest),
    }
    monkeypatch.setattr(os, refusing, stand_ins[refusing])
    busy = start().put(*keys(FIRST + 3))
    busy.history.close_log_file()
    busy.put("later")
    assert len(refused) == 2  # Once for each time that the file is opened.
    assert log_numbers(folder) == [FIRST]
    assert start().keys() == [*keys(FIRST + 3), "later"]


@pytest.mark.parametrize("lost_markers", [False, True])
def test_entries_that_end_just_before_at_or_after_a_block_are_found_again(
    start, folder, lost_markers
):
    busy, names = start().put(*keys(FIRST + 1)), []
    for name, repeats in itertools.product("abcdefgh", range(BLOCK_BYTES - 300, BLOCK_BYTES)):
        size = 8 + len(encode_part(*part_of(name, repeats)))
        if name not in names and size == BLOCK_BYTES - 1 + len(names) % 3:
            names.append(name)
            busy.put(name, repeats=repeats)
    assert len(names) > 3
    if lost_markers:
        for number in range(FIRST + 1, len(busy.puts)):
            (folder / parts.file_name(number)).unlink()
    assert busy.keys() == start().keys() == [*keys(FIRST + 1), *names]


def test_a_link_that_timed_out_and_lands_later_finds_its_entry(start, before_link):
    busy, links = start().put(*keys(7)), []
    before_link(7, lambda link: links.append(link) or failing(errno.ETIMEDOUT)())
    with pytest.raises(TimeoutError):
        busy.put("late")
    links[0]()
    assert start().keys() == [*keys(7), "late"]


def test_a_table_can_be_read_while_the_disk_has_no_room_to_recover_a_put(
    start, folder, monkeypatch
):
    start().put(*keys(7))
    (folder / parts.file_name(6)).unlink()
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", failing(errno.ENOSPC))
        assert (new := start()).keys() == keys(6)
    assert new.put("next").keys() == [*keys(7), "next"]


def test_a_server_that_wants_to_put_ends_the_log_of_a_busy_one(start, folder):
    busy = start().put(*keys(7))
    behind = start()
    busy.put("ahead")
    assert not behind.history.add(7, behind.history.draft(encode_part(*part_of("other"))))
    busy.put("after")
    assert (folder / parts.file_name(8)).read_bytes() == encode_part(*part_of("after"))
    assert behind.put("other").keys() == [*keys(7), "ahead", "after", "other"]


def test_a_link_that_was_made_but_reported_as_failed_keeps_its_entry(start, before_link):
    busy = start().put(*keys(7))
    before_link(7, lambda link: link())
    assert busy.put("once", "next").keys() == start().keys() == [*keys(7), "once", "next"]


def test_a_put_that_another_server_placed_counts_as_added(start, tmp_path, before_link):
    async def add_all():
        history, wakeups = History(FolderShelf(tmp_path), ID), PipeWakeups(tmp_path)
        table = LiveTable(history, {"created": 0}, wakeups, asyncio.to_thread)
        return [await add_to(table, key) for key in keys(9)]

    before_link(7, lambda link: start())
    assert asyncio.run(add_all()) == [True] * 9
    assert start().keys() == keys(9)


def test_an_error_on_the_thread_of_a_log_reaches_the_writer_and_later_puts_go_on(
    start, tmp_path, before_link
):
    async def add_all():
        history, wakeups = History(FolderShelf(tmp_path), ID), PipeWakeups(tmp_path)
        table = LiveTable(history, {"created": 0}, wakeups, asyncio.to_thread)
        adding = (add_to(table, key) for key in keys(16))
        return await asyncio.gather(*adding, return_exceptions=True)

    before_link(7, failing(errno.ENOSPC))
    outcomes = dict(zip(keys(16), asyncio.run(add_all()), strict=True))
    [refused] = (key for key, outcome in outcomes.items() if outcome is not True)
    assert outcomes.pop(refused).errno == errno.ENOSPC
    assert sorted(start().keys()) == sorted(outcomes)


def test_a_pause_closes_the_file_of_a_log_and_the_next_put_goes_on_in_it(start, tmp_path, folder):
    async def add_with_pauses():
        history, wakeups = History(FolderShelf(tmp_path), ID), PipeWakeups(tmp_path)
        table = LiveTable(history, {"created": 0}, wakeups, asyncio.to_thread)
        for some in (keys(FIRST + 3), ["later"]):
            for key in some:
                await add_to(table, key)
            await asyncio.to_thread(wait_for, lambda: not open_files(folder), 30)

    asyncio.run(add_with_pauses())
    assert log_numbers(folder) == [FIRST]
    assert start().keys() == [*keys(FIRST + 3), "later"]


def test_the_file_of_a_log_is_closed_even_if_an_error_of_its_write_is_still_held(
    start, folder, monkeypatch
):
    busy = start().put(*keys(7))
    monkeypatch.setattr(os, "pwrite", failing(errno.ENOSPC))
    with pytest.raises(OSError, match="No space") as held:
        busy.put("refused")
    assert len(open_files(folder)) == 1
    busy.history.close_log_file()
    assert held.value.__traceback__ and not open_files(folder)


def test_a_log_that_another_machine_has_removed_is_taken_for_a_table_that_is_gone(
    start, tmp_path, monkeypatch
):
    busy = start().put(*keys(7))
    History(FolderShelf(tmp_path), ID).clear()
    monkeypatch.setattr(os, "pwrite", failing(errno.ESTALE))  # As a network mount would.
    with pytest.raises(NotFound, match="has been removed"):
        busy.put("late")


def test_the_largest_put_that_is_logged_fits_and_leaves_nothing_in_a_later_entry(start, folder):
    repeats = logs.MOST_LOGGED_BYTES - 1000
    repeats += logs.MOST_LOGGED_BYTES - len(encode_part(*part_of("x", repeats)))
    while len(encode_part(*part_of("x", repeats))) > logs.MOST_LOGGED_BYTES:
        repeats -= 1  # Its checksum may have gained a digit.
    start().put(*keys(FIRST + 1)).put("x", repeats=repeats).put("small")
    log = (folder / f"{parts.file_name(FIRST)}.log").read_bytes()
    assert log[-BLOCK_BYTES + 8 :] == encode_part(*part_of("small")).ljust(BLOCK_BYTES - 8, b"\0")
    assert start().keys() == [*keys(FIRST + 1), "x", "small"]


def test_a_put_into_a_log_after_the_table_is_gone_leaves_nothing(start, folder):
    busy = start().put(*keys(7))
    (folder.parents[1] / "open" / ID).unlink()  # The first step of `rm`, and of a seal's last.
    assert not busy.history.add(7, busy.history.draft(encode_part(*part_of("late"))))
    assert not folder.exists()


def test_servers_that_race_agree_on_one_order_with_each_put_once(start, folder):
    def write(name):
        server, rng = start(), random.Random(name)
        for key in keys(150, name):
            server.put(key)
            if rng.random() < 0.1:  # The others have a log going when this one comes back.
                time.sleep(0.03)
                server = rng.choice([start, lambda same=server: same])()
        return server

    with ThreadPoolExecutor() as threads:
        servers = list(threads.map(write, "abc"))
    order = start().keys()
    for name, server in zip("abc", servers, strict=True):
        assert server.keys() == order
        assert [key for key in order if key[0] == name] == keys(150, name)


def test_another_server_reads_and_seals_what_a_busy_one_has_logged(server, start_server):
    there = Client(start_server(cache_dir=server.cache_dir).address)
    writer = open_writer(Client(server.address))
    reading = Reading(there.dataset(writer.name).numpy(layout="strided"))
    for number in range(12):
        writer.put(numbered(number, number + 1))
        assert reading.next() == [number]
    assert log_numbers(server.cache_dir / "live" / "parts" / writer.id) == [FIRST]
    assert all_numbers(there.writer(writer.name).seal().numpy()) == [[n] for n in range(12)]
    with pytest.raises(InvalidRequest, match="is sealed"):
        writer.put(numbered(0, 1))
