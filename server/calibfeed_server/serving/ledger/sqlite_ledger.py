"""The ledger of one machine: a SQLite file that any number of its servers may share."""

import asyncio
import contextlib
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from calibfeed.contract.errors import Unavailable
from calibfeed_server.runtime import background
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.serving.ledger import claims, tokens
from calibfeed_server.serving.ledger.claims import Ask, Grant, Job, Ledger, Pass, Terms

T = TypeVar("T")

LEDGER_FILE = "ledger.sqlite"
FORMAT_VERSION = 1

_SWEEP_SECONDS = 60.0
_BUSY_SECONDS = 10.0

_SCHEMA = (
    """CREATE TABLE jobs (
        name TEXT PRIMARY KEY, token TEXT NOT NULL, last_used REAL NOT NULL, expires REAL NOT NULL
    )""",
    "CREATE INDEX jobs_by_expiry ON jobs (expires)",
    """CREATE TABLE tokens (
        job TEXT REFERENCES jobs ON DELETE CASCADE, token TEXT, PRIMARY KEY (job, token)
    ) WITHOUT ROWID""",
    """CREATE TABLE passes (
        id INTEGER PRIMARY KEY, job TEXT NOT NULL REFERENCES jobs ON DELETE CASCADE,
        task TEXT NOT NULL, epoch INTEGER NOT NULL, terms TEXT NOT NULL,
        claimed INTEGER NOT NULL DEFAULT 0, UNIQUE (job, task, epoch)
    )""",
    """CREATE TABLE claims (
        pass INTEGER REFERENCES passes ON DELETE CASCADE, dp_rank INTEGER, step INTEGER,
        batch INTEGER NOT NULL, PRIMARY KEY (pass, dp_rank, step)
    ) WITHOUT ROWID""",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
# The terms of a pass over a live table have no number of batches, so its end is noted here. Older
# servers ignore this table, so it is added to a file that lacks it without a new format version.
_FINISHED_LIVE_PASSES = """CREATE TABLE IF NOT EXISTS finished_live_passes (
    pass INTEGER PRIMARY KEY REFERENCES passes ON DELETE CASCADE
)"""


class SqliteLedger(Ledger):
    """Keeps claims in a file that appears with the first of them. Make it in the event loop."""

    def __init__(self, path: Path, settings: Settings) -> None:
        super().__init__(settings)
        self._path = path
        self._database: sqlite3.Connection | None = None
        self._thread = ThreadPoolExecutor(1, "ledger")
        seconds = min(_SWEEP_SECONDS, settings.job_idle_seconds)
        self._sweeper = background.repeat("remove idle jobs", self._sweep, seconds)

    async def _claim(self, ask: Ask, last: str) -> tuple[Grant, str]:
        grant = await self._run(lambda database: _claim(database, ask, last, self._settings))
        return grant, grant.token if grant.new else last

    async def jobs(self) -> list[Job]:
        return await self._run(_jobs) if self._exists() else []

    async def remove(self, job: str) -> None:
        def delete(database: sqlite3.Connection) -> bool:
            return database.execute("DELETE FROM jobs WHERE name = ?", (job,)).rowcount > 0

        if not (self._exists() and await self._run(delete)):
            raise claims.unknown(job)

    async def close(self) -> None:
        self._sweeper.cancel()
        await asyncio.wrap_future(self._thread.submit(self._disconnect))
        self._thread.shutdown()

    def _exists(self) -> bool:
        return self._database is not None or self._path.exists()

    async def _sweep(self) -> None:
        """Drops the idle jobs of a ledger that nobody asks. Any transaction does that."""
        if self._exists():
            await self._run(lambda database: None)

    async def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(self._transact, work))

    def _transact(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            database = self._database = self._database or _connect(self._path)
            with database:
                database.execute("BEGIN IMMEDIATE")
                database.execute("DELETE FROM jobs WHERE expires <= ?", (time.time(),))
                return work(database)
        except sqlite3.DatabaseError as error:
            self._disconnect()
            raise Unavailable(
                f"The server cannot use its ledger, {LEDGER_FILE} in its cache folder: {error}. "
                "Check the disk. If the file is damaged, remove it and restart the dynamic jobs."
            ) from error

    def _disconnect(self) -> None:
        if self._database is not None:
            self._database.close()
            self._database = None


def _connect(path: Path) -> sqlite3.Connection:
    with contextlib.ExitStack() as on_failure:
        database = sqlite3.connect(path, timeout=_BUSY_SECONDS, isolation_level=None)
        on_failure.callback(database.close)
        with database:
            database.execute("BEGIN IMMEDIATE")
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise claims.newer(version, FORMAT_VERSION)
            for statement in _SCHEMA if version == 0 else ():
                database.execute(statement)
            database.execute(_FINISHED_LIVE_PASSES)
        _use_write_ahead_log(database)
        database.execute("PRAGMA foreign_keys = ON")
        on_failure.pop_all()
    return database


def _use_write_ahead_log(database: sqlite3.Connection) -> None:
    """Switches to the write-ahead log, where claims outlive the process without a sync each.

    A power cut may lose the newest ones, which ranks notice by their tokens. The switch fails at
    once if another server is in the file; the default journal is just as correct.
    """
    with contextlib.suppress(sqlite3.OperationalError):
        if database.execute("PRAGMA journal_mode = WAL").fetchone() == ("wal",):
            database.execute("PRAGMA synchronous = NORMAL")


def _claim(database: sqlite3.Connection, ask: Ask, last: str, settings: Settings) -> Grant:
    token = _join_job(database, ask, settings)
    pass_id, claimed = _join_pass(database, ask)
    group = (pass_id, ask.dp_rank)
    (steps,) = database.execute(
        "SELECT coalesce(max(step) + 1, 0) FROM claims WHERE pass = ? AND dp_rank = ?", group
    ).fetchone()
    if ask.step > steps:
        raise claims.lost(ask)
    rows = database.execute(
        "SELECT batch FROM claims WHERE pass = ? AND dp_rank = ? AND step >= ? "
        "ORDER BY step LIMIT ?",
        (*group, ask.step, ask.count),
    )
    held = [batch for (batch,) in rows]
    new = range(claimed, min(claimed + ask.count - len(held), ask.claimable))
    began_live = ask.terms.batches == 0
    if began_live and not ask.growing and claimed + len(new) >= ask.claimable:
        database.execute("INSERT OR IGNORE INTO finished_live_passes VALUES (?)", (pass_id,))
    if not new:
        return Grant(token, held, 0)
    continues = _series_end(database, ask.job, last) == last
    token = tokens.shifted(last, 1) if continues else tokens.first()
    database.execute("INSERT INTO tokens VALUES (?, ?)", (ask.job, token))
    database.execute(
        "DELETE FROM tokens WHERE job = :job AND token = :old "
        "AND NOT EXISTS (SELECT 1 FROM tokens WHERE job = :job AND token < 's')",
        {"job": ask.job, "old": tokens.shifted(token, -tokens.KEPT)},
    )
    database.execute("UPDATE jobs SET token = ? WHERE name = ?", (token, ask.job))
    database.executemany(
        "INSERT INTO claims VALUES (?, ?, ?, ?)",
        [(*group, step, batch) for step, batch in enumerate(new, steps)],
    )
    database.execute("UPDATE passes SET claimed = ? WHERE id = ?", (claimed + len(new), pass_id))
    return Grant(token, [*held, *new], len(new))


def _series_end(database: sqlite3.Connection, job: str, token: str) -> str:
    """The job's last token in the series of `token`, or "". A plain token is a series of one."""
    series = token.partition(".")[0]
    query = "SELECT max(token) FROM tokens WHERE job = ? AND token BETWEEN ? AND ?"
    return database.execute(query, (job, series, f"{series}.~")).fetchone()[0] or ""


def _join_job(database: sqlite3.Connection, ask: Ask, settings: Settings) -> str:
    """Makes or renews the job. Returns its newest token, which is empty before the first claim."""
    if ask.token and ask.token > _series_end(database, ask.job, ask.token):
        raise claims.lost(ask)
    found = database.execute("SELECT token FROM jobs WHERE name = ?", (ask.job,)).fetchone()
    if not found:
        (count,) = database.execute("SELECT count(*) FROM jobs").fetchone()
        if count >= settings.max_jobs and _unfinished_jobs(database) >= settings.max_jobs:
            raise claims.full(ask, settings)
    now = time.time()
    database.execute(
        "INSERT INTO jobs VALUES (?, '', ?, ?) ON CONFLICT (name) "
        "DO UPDATE SET last_used = excluded.last_used, expires = excluded.expires",
        (ask.job, now, now + settings.job_idle_seconds),
    )
    return found[0] if found else ""


def _unfinished_jobs(database: sqlite3.Connection) -> int:
    """How many jobs have a pass with unclaimed batches, or one that may still get more."""
    query = """SELECT count(DISTINCT job) FROM passes
        WHERE (claimed = 0 OR claimed != json_extract(terms, '$.batches'))
        AND id NOT IN finished_live_passes"""
    return int(database.execute(query).fetchone()[0])


def _join_pass(database: sqlite3.Connection, ask: Ask) -> tuple[int, int]:
    """Finds or makes the pass. Returns its id, and how many of its batches are claimed."""
    task = (ask.job, ask.task)
    found = database.execute("SELECT terms FROM passes WHERE job = ? AND task = ?", task).fetchone()
    if found and not ask.terms.fits(held := Terms.from_json(found[0])):
        raise claims.other_terms(ask, held)
    database.execute(
        "INSERT OR IGNORE INTO passes (job, task, epoch, terms) VALUES (?, ?, ?, ?)",
        (*task, ask.epoch, ask.terms.to_json()),
    )
    pass_id, claimed = database.execute(
        "SELECT id, claimed FROM passes WHERE job = ? AND task = ? AND epoch = ?",
        (*task, ask.epoch),
    ).fetchone()
    return pass_id, claimed


def _jobs(database: sqlite3.Connection) -> list[Job]:
    jobs = {
        name: Job(name, last_used, expires, [])
        for name, last_used, expires in database.execute(
            "SELECT name, last_used, expires FROM jobs ORDER BY name"
        )
    }
    for pass_id, job, task, epoch, terms in database.execute(
        "SELECT id, job, task, epoch, terms FROM passes ORDER BY job, task, epoch"
    ):
        claimed = database.execute(
            "SELECT dp_rank, count(*) FROM claims WHERE pass = ? GROUP BY dp_rank", (pass_id,)
        )
        jobs[job].passes.append(Pass(task, epoch, Terms.from_json(terms), dict(claimed)))
    return list(jobs.values())
