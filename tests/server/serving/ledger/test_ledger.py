"""What every ledger must do. Add an implementation to `store` to hold it to all of this."""

import asyncio
import contextlib
import functools
import random
import sqlite3
from dataclasses import replace

import pytest
import valkey

from calibfeed import CalibfeedError, InvalidRequest, LimitExceeded, NotFound, Unavailable
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.serving.ledger import tokens
from calibfeed_server.serving.ledger.claims import Ask, Terms
from calibfeed_server.serving.ledger.sqlite_ledger import SqliteLedger
from calibfeed_server.serving.ledger.valkey_ledger import ValkeyLedger
from calibfeed_server.store.replicated import valkey_link
from harness.server import wait_for

TERMS = Terms(dataset_id="ab", digest="cd", dp_size=3, batch_size=4, order="stored", batches=5)
LONG = replace(TERMS, batches=1000)


class Sqlite:
    def __init__(self, request):
        self.path = request.getfixturevalue("tmp_path") / "ledger"

    def open(self, settings):
        return SqliteLedger(self.path, settings)

    def _connect(self):
        return contextlib.closing(sqlite3.connect(self.path))

    def contents(self):
        with self._connect() as database:
            return [line for line in database.iterdump() if line.startswith("INSERT")]

    def set_back(self, contents):
        emptying = [f"DELETE FROM {name};" for name in ("jobs", "tokens", "passes", "claims")]
        with self._connect() as database:
            database.executescript("".join(["BEGIN;", *emptying, *contents, "COMMIT;"]))

    def make_newer(self):
        with self._connect() as database:
            database.execute("PRAGMA user_version = 2")

    def tokens(self):
        with self._connect() as database:
            return {token for (token,) in database.execute("SELECT token FROM tokens")}

    def add_plain_token(self, token):
        with self._connect() as database, database:
            database.execute("INSERT INTO tokens VALUES ('j', ?)", (token,))
            database.execute("UPDATE jobs SET token = ?", (token,))


class Valkey:
    def __init__(self, request):
        self.url = request.getfixturevalue("valkey_server").url
        self.client = valkey.Valkey.from_url(self.url)
        request.addfinalizer(self.client.close)

    def open(self, settings):
        return ValkeyLedger(valkey_link.connect(self.url), settings)

    def contents(self):
        return {key: self.client.dump(key) for key in self.client.scan_iter()}

    def set_back(self, contents):
        for key, value in contents.items():
            self.client.restore(key, 0, value, replace=True)

    def make_newer(self):
        self.client.hset("calibfeed:job:j", "about:format", 2)

    def tokens(self):
        fields = map(bytes.decode, self.client.hkeys("calibfeed:job:j"))
        return {field.removeprefix("token:") for field in fields if field.startswith("token:")}

    def add_plain_token(self, token):
        self.client.hset("calibfeed:job:j", mapping={f"token:{token}": "", "about:token": token})


@pytest.fixture(params=[Sqlite, pytest.param(Valkey, marks=pytest.mark.slow)])
def store(request):
    return request.param(request)


@pytest.fixture
def opened(store):
    """Opens a ledger. Those of one test share their store, as servers would."""
    return lambda **settings: _closing(store.open(Settings(**settings)))


@contextlib.asynccontextmanager
async def _closing(ledger):
    try:
        yield ledger
    finally:
        await ledger.close()


def in_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(test(**fixtures))

    return run


def ask(dp_rank=0, step=0, count=1, **more):
    given = {"job": "j", "task": "t", "epoch": 0, "terms": TERMS, "token": "", **more}
    return Ask(dp_rank=dp_rank, step=step, count=count, **given)


async def batches(ledger, *where, **more):
    return (await ledger.claim(ask(*where, **more))).batches


@in_loop
async def test_the_first_to_ask_claims_and_later_ones_get_the_same(opened):
    async with opened() as ledger:
        assert await batches(ledger, 1, 0) == [0]
        assert await batches(ledger, 0, 0, 2) == [1, 2]
        grant = await ledger.claim(ask(1, 0, 2))
        assert (grant.batches, grant.new) == ([0, 3], 1)
        assert await batches(ledger, 0, 1) == [2]


@in_loop
async def test_the_end_is_decided_after_looking_for_a_claim(opened):
    async with opened() as ledger:
        assert await batches(ledger, 0, 0, 2) == [0, 1]
        assert await batches(ledger, 1, 0, 9) == [2, 3, 4]
        assert await batches(ledger, 0, 2) == await batches(ledger, 2, 0) == []
        assert await batches(ledger, 0, 0, 9) == [0, 1]


@in_loop
async def test_jobs_tasks_and_epochs_are_independent(opened):
    async with opened() as ledger:
        await batches(ledger, 0, 0, 5)
        other_task = {"task": "u", "terms": replace(TERMS, batch_size=2)}
        for other in ({"job": "k"}, other_task, {"epoch": 1}, {"job": "j:t", "task": "0"}):
            assert await batches(ledger, 1, 0, 2, **other) == [0, 1]


@pytest.mark.parametrize(
    "change", [{"batch_size": 2}, {"dp_size": 2}, {"order": "shuffled"}, {"digest": "ef"}]
)
@in_loop
async def test_other_parameters_are_refused_with_both_sides(opened, change):
    ((name, value),) = change.items()
    sides = f"{name} is {getattr(TERMS, name)!r} in the job and {value!r} here"
    async with opened() as ledger:
        await batches(ledger)
        before = await ledger.jobs()
        for epoch in (0, 1):
            with pytest.raises(InvalidRequest, match=sides):
                await batches(ledger, 1, epoch=epoch, terms=replace(TERMS, **change))
        assert await ledger.jobs() == before


@in_loop
async def test_claims_and_token_survive_a_restart(opened):
    async with opened() as ledger:
        await batches(ledger, 1)
        first = await ledger.claim(ask(0, 0, 2))
    async with opened() as ledger:
        assert await batches(ledger, 0, 0, 3, token=first.token) == [1, 2, 3]


@in_loop
async def test_a_lost_job_is_noticed_even_if_its_name_is_back(opened):
    async with opened() as ledger:
        token = (await ledger.claim(ask())).token
        await ledger.remove("j")
        for stale in (ask(token=token), ask(step=1)):
            with pytest.raises(NotFound, match="does not hold the claims of job 'j'"):
                await ledger.claim(stale)
        assert await ledger.jobs() == []
        assert await batches(ledger, 2) == [0]
        with pytest.raises(NotFound):
            await ledger.claim(ask(token=token))
        with pytest.raises(NotFound, match="no job 'k'"):
            await ledger.remove("k")


@in_loop
async def test_jobs_list_each_groups_progress(opened):
    async with opened(job_idle_seconds=500) as ledger:
        await batches(ledger, job="k")
        await batches(ledger, 1, epoch=1)
        await batches(ledger, 2, 0, 3)
        await batches(ledger, 0)
        first, second = await ledger.jobs()
    assert (first.name, second.name) == ("j", "k")
    assert first.expires == pytest.approx(first.last_used + 500, abs=1)
    assert [(each.task, each.epoch, each.terms, each.claimed) for each in first.passes] == [
        ("t", 0, TERMS, {0: 1, 2: 3}),
        ("t", 1, TERMS, {1: 1}),
    ]


@in_loop
async def test_an_idle_job_expires_whole_and_any_request_renews_it(opened):
    async with opened(job_idle_seconds=0.05) as brief, opened() as lasting:
        await batches(lasting, job="kept")
        for epoch in (0, 1):
            await batches(lasting, job="idle", epoch=epoch)
        renewed = (await lasting.jobs())[1].expires
        await batches(brief, job="idle")
        await asyncio.sleep(0.1)
        await batches(lasting, job="kept")
        (job,) = await lasting.jobs()
        assert job.name == "kept"
        assert job.expires > renewed
        assert await batches(lasting, 1, job="idle", epoch=1) == [0]


@in_loop
async def test_only_a_new_job_meets_the_limit_on_jobs(opened):
    async with opened(max_jobs=1) as ledger:
        await batches(ledger)
        with pytest.raises(LimitExceeded, match="--max-jobs"):
            await batches(ledger, job="k")
        assert await batches(ledger, task="u") == [0]
        await ledger.remove("j")
        assert await batches(ledger, job="k") == [0]


@in_loop
async def test_a_finished_job_keeps_no_new_one_out_and_still_replays(opened):
    async with opened(max_jobs=1) as ledger:
        for job in ("a", "b"):
            assert await batches(ledger, job=job, count=9) == [0, 1, 2, 3, 4]
        await batches(ledger, job="a", epoch=1)
        with pytest.raises(LimitExceeded, match="--max-jobs"):
            await batches(ledger, job="c")
        await batches(ledger, job="a", epoch=1, count=9)
        await ledger.remove("a")
        assert await batches(ledger, job="c") == [0]
        with pytest.raises(LimitExceeded, match="--max-jobs"):
            await batches(ledger, job="d")
        assert await batches(ledger, job="b", count=9) == [0, 1, 2, 3, 4]
        assert await batches(ledger, job="b", dp_rank=1) == []


@pytest.mark.parametrize("at_the_end", [2, 3])
@in_loop
async def test_a_job_on_a_live_table_is_finished_once_all_is_claimed_after_the_end(
    opened, at_the_end
):
    live = {"terms": replace(TERMS, batches=0), "count": 9}
    async with opened(max_jobs=1) as ledger:
        assert await batches(ledger, available=2, growing=True, **live) == [0, 1]
        with pytest.raises(LimitExceeded, match="--max-jobs"):
            await batches(ledger, job="k")
        assert await batches(ledger, available=at_the_end, **live) == [*range(at_the_end)]
        # This rank's server has not heard of the end.
        assert await batches(ledger, 1, available=2, growing=True, **live) == []
        assert await batches(ledger, job="k", count=9) == [0, 1, 2, 3, 4]
        assert await batches(ledger, available=at_the_end, **live | {"count": 1}, epoch=1) == [0]
        with pytest.raises(LimitExceeded, match="--max-jobs"):
            await batches(ledger, job="l")


@in_loop
async def test_ranks_racing_through_two_servers_agree_and_take_each_batch_once(opened):
    terms, rng = replace(TERMS, batches=200), random.Random(0)

    async def rank(ledgers, dp_rank):
        taken = []
        while more := await batches(
            rng.choice(ledgers), dp_rank, len(taken), rng.randint(1, 4), terms=terms
        ):
            taken += more
        return taken

    async with opened() as one, opened() as two:
        taken = await asyncio.gather(*(rank([one, two], r % 3) for r in range(6)))
    assert taken[:3] == taken[3:]
    assert sorted(taken[0] + taken[1] + taken[2]) == list(range(200))


@in_loop
async def test_a_store_that_was_set_back_is_noticed_even_after_new_claims(opened, store):
    async with opened() as ledger:
        early = (await ledger.claim(ask(0, 0))).token
        backup = store.contents()
        late = (await ledger.claim(ask(0, 1, token=early))).token
        bystander = (await ledger.claim(ask(0, 0))).token
        store.set_back(backup)
        assert await batches(ledger, 1, 0) == [1]
        assert await batches(ledger, 0, 1, token=early) == [2]
        for stale in (ask(0, 2, token=late), ask(0, 1, token=bystander)):
            with pytest.raises(NotFound, match="was set back"):
                await ledger.claim(stale)


@pytest.mark.parametrize("store", [pytest.param(Valkey, marks=pytest.mark.slow)], indirect=True)
@in_loop
async def test_the_token_of_a_claim_that_was_sent_twice_is_never_given_again(opened, store):
    """Valkey's client repeats a command whose answer was lost with its connection."""
    async with opened() as ledger:
        await ledger.claim(ask(0, 0))
        backup, script = store.contents(), ledger._script

        async def twice(*arguments):
            await script(*arguments)
            return await script(*arguments)

        ledger._script = twice
        lost = (await ledger.claim(ask(0, 1))).token
        ledger._script = script
        store.set_back(backup)
        assert await batches(ledger, 1, 0) == [1]
        with pytest.raises(NotFound, match="was set back"):
            await ledger.claim(ask(0, 1, token=lost))


async def many_tokens(ledger, count, dp_rank=0, start=0):
    """The tokens of `count` calls that each claim one batch."""
    asks = (ask(dp_rank, start + step, terms=LONG) for step in range(count))
    return [(await ledger.claim(each)).token for each in asks]


@in_loop
async def test_tokens_are_trimmed_and_the_oldest_still_holds_after_a_restart(opened, store):
    async with opened() as ledger:
        given = await many_tokens(ledger, tokens.KEPT + 20)
    assert store.tokens() == set(given[20:])
    async with opened() as ledger:
        assert await batches(ledger, 0, 0, 2, terms=LONG, token=given[0]) == [0, 1]


@pytest.mark.parametrize("restart", [False, True])
@in_loop
async def test_a_lost_token_stays_refused_however_many_claims_follow(
    opened, store, monkeypatch, restart
):
    monkeypatch.setattr(tokens, "KEPT", 2)
    async with opened() as ledger, opened() as other:
        held = await many_tokens(ledger, 5)
        backup = store.contents()
        lost = await many_tokens(ledger, 3, start=5)
        store.set_back(backup)
        await many_tokens(other if restart else ledger, 20, dp_rank=1)
        for token in held:
            assert await batches(ledger, terms=LONG, token=token) == [0]
        for token in lost:
            with pytest.raises(NotFound, match="was set back"):
                await batches(ledger, terms=LONG, token=token)


@in_loop
async def test_a_job_that_an_older_server_claims_in_keeps_its_tokens(opened, store, monkeypatch):
    monkeypatch.setattr(tokens, "KEPT", 2)
    plain = "f0" * 12
    async with opened() as ledger:
        given = await many_tokens(ledger, 1)
        store.add_plain_token(plain)
        given += await many_tokens(ledger, 9, start=1)
        assert store.tokens() == {plain, *given}
        assert await batches(ledger, terms=LONG, token=plain) == [0]
        for unknown in ("f0" * 11, "e0" * 12, "s", "s.", "."):
            with pytest.raises(NotFound):
                await batches(ledger, terms=LONG, token=unknown)


@in_loop
async def test_the_largest_numbers_stay_apart(opened):
    async with opened(job_idle_seconds=1e30) as ledger:
        for epoch in (2**63 - 1, 2**63 - 2):
            assert await batches(ledger, 0, 0, 1024, epoch=epoch, task="a:b") == [0, 1, 2, 3, 4]
        with pytest.raises(NotFound):
            await batches(ledger, 0, 2**63 - 1)
        (job,) = await ledger.jobs()
    assert [(each.task, each.epoch) for each in job.passes] == [
        ("a:b", 2**63 - 2),
        ("a:b", 2**63 - 1),
    ]


@in_loop
async def test_the_store_empties_itself_without_being_asked(opened, store):
    async with opened(job_idle_seconds=0.05) as ledger:
        assert await batches(ledger, 0, 0, 3) == [0, 1, 2]
        await asyncio.to_thread(wait_for, lambda: not store.contents())


@in_loop
async def test_a_newer_format_is_refused_and_left_alone(opened, store):
    async with opened() as ledger:
        await batches(ledger)
    store.make_newer()
    before = store.contents()
    async with opened() as ledger:
        for call in (ledger.jobs, lambda: batches(ledger, 1)):
            with pytest.raises(CalibfeedError, match=r"format version 2.*Upgrade"):
                await call()
    assert store.contents() == before


@in_loop
async def test_sqlite_makes_no_file_until_there_is_a_claim(tmp_path):
    async with _closing(SqliteLedger(tmp_path / "ledger", Settings())) as ledger:
        assert await ledger.jobs() == []
        with pytest.raises(NotFound):
            await ledger.remove("j")
    assert list(tmp_path.iterdir()) == []


@in_loop
async def test_a_damaged_sqlite_file_is_named_and_works_once_removed(tmp_path):
    path = tmp_path / "ledger"
    path.write_bytes(b"not a database" * 100)
    async with _closing(SqliteLedger(path, Settings())) as ledger:
        with pytest.raises(Unavailable, match="If the file is damaged, remove it"):
            await batches(ledger)
        path.unlink()
        assert await batches(ledger) == [0]
