"""Notices that ranks of one launch got different tables for one recipe.

Each Prepare adds a line to the launch's log and then reads it, so of two ranks at least the later
one sees the other. A log is in the cache folder, or in Valkey if there is a --ledger.
"""

import asyncio
import collections
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from calibfeed.contract.errors import Unavailable
from calibfeed.contract.wire.launches import OTHER_TABLE, Launch
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.store import locks
from calibfeed_server.store.replicated import valkey_link

log = logging.getLogger(__name__)

# It is part of each log's name, so servers of different formats never read each other's.
FORMAT_VERSION = 1
KEPT_SECONDS = 86_400

# A log that is this long starts afresh. Only a run id that is used day after day gets there.
_MOST_LINES = 32_768
# A table is worth more than a warning, so a log that hangs is given up.
_WAIT_SECONDS = 2.0


class Launches:
    def __init__(self, settings: Settings) -> None:
        self._folder = settings.cache_dir / "launches" / f"v{FORMAT_VERSION}"
        url, password = settings.ledger, settings.ledger_password
        self._valkey = valkey_link.connect(url, password) if url else None

    def arrive(self, text: str) -> Callable[[str], Awaitable[list[str]]]:
        """Takes a request's `launch` as it arrives. The result turns its table's id into notes."""
        launch, arrived = Launch.decode(text), time.time()

        async def notes(table: str) -> list[str]:
            if launch is None:
                return []
            line = f"{time.time():.3f} {launch.rank} {launch.process} {table}"
            try:
                lines = await asyncio.wait_for(self._add(launch.key, line), _WAIT_SECONDS)
            except (OSError, Unavailable, asyncio.TimeoutError) as error:
                log.warning("Could not compare the tables of a launch's ranks: %r", error)
                return []
            return await asyncio.to_thread(_compare, lines, launch, table, arrived - launch.age)

        return notes

    async def close(self) -> None:
        if self._valkey is not None:
            await self._valkey.aclose()

    async def _add(self, key: str, line: str) -> list[str]:
        """Adds a line to a log, and returns all of its lines."""
        if self._valkey is None:
            return await asyncio.to_thread(_add_to_file, self._folder / key, line)
        name = f"calibfeed:launch:v{FORMAT_VERSION}:{key}"
        with valkey_link.reaching():
            steps = self._valkey.pipeline(transaction=True)
            steps.rpush(name, line)
            steps.expire(name, KEPT_SECONDS)
            steps.lrange(name, 0, -1)
            lines: list[str] = (await steps.execute())[-1]
            if len(lines) >= _MOST_LINES:
                await self._valkey.delete(name)
        return lines


def _add_to_file(path: Path, line: str) -> list[str]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with locks.exclusive(path.parent):
        if not path.exists() or _has_expired(path):
            for old in filter(_has_expired, list(path.parent.iterdir())):
                old.unlink(missing_ok=True)
        with path.open("a+", encoding="ascii", errors="replace") as file:
            # The break comes first, so that a line that a crash cut short spoils only itself.
            file.write(f"\n{line}")
            file.seek(0)
            lines = file.read().splitlines()
        if len(lines) >= _MOST_LINES:
            path.unlink()
    return lines


def _has_expired(path: Path) -> bool:
    return time.time() - path.stat().st_mtime > KEPT_SECONDS


def _compare(lines: list[str], launch: Launch, table: str, since: float) -> list[str]:
    """A note on a rank that is in the same run as this one, and has never had its table.

    Lines from before `since` are of an earlier launch. Within one, a rank's nth process is taken
    to belong with the nth of each other rank.
    """
    ranks: dict[int, dict[str, list[str]]] = collections.defaultdict(dict)  # Tables, by process.
    for line in lines:
        with contextlib.suppress(ValueError):
            written, rank, process, theirs = line.split(" ")
            if float(written) >= since and len(theirs) == len(table):
                ranks[int(rank)].setdefault(process, []).append(theirs)
    own = list(ranks.pop(launch.rank, {}))
    for other, processes in sorted(ranks.items()) if own[-1:] == [launch.process] else ():
        tables = list(processes.values())[-1]
        if len(processes) == len(own) and table not in tables:
            return [
                f"{OTHER_TABLE} for the same recipe: rank {launch.rank} has {table}, and rank "
                f"{other} has {tables[0]}. A source or the tokenizer changed while they started, "
                "or differs between their machines, so their shares may repeat and miss rows. "
                "Start again once the data is complete, or open one table on all ranks with "
                "client.dataset(ID). Ranks that have their own data pass dp_size=1."
            ]
    return []
