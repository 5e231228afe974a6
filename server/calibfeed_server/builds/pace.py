"""How fast a build goes, how long it will take, and whether it will fit the server's limits."""

import collections
import logging
import shutil
import time
from typing import TYPE_CHECKING, NamedTuple

from calibfeed.contract.errors import Unavailable
from calibfeed.contract.recipe import Recipe
from calibfeed_server.builds.server_link import ServerLink
from calibfeed_server.runtime import logs
from calibfeed_server.runtime.settings import Settings

if TYPE_CHECKING:
    from calibfeed_server.builds.executors.demand import Demand

# Rates are those of the last so many seconds, and need at least the second time.
_WINDOW_SECONDS = 10.0
_LEAST_SECONDS = 0.3
# A forecast is trusted for a warning once the build has run this long.
_SETTLED_SECONDS = 5.0


def least_bytes(recipe: Recipe) -> int:
    """The size that its table will have at least. The recipe alone shows one only for full rows."""
    if recipe.fit not in ("full", "window", "pack") or recipe.allow_fewer or recipe.compat:
        return 0
    return (recipe.num_samples or 0) * recipe.seq_len * _bytes_a_token(recipe)


def check_room(recipe: Recipe, settings: Settings) -> None:
    """Raises if the recipe alone shows that its table will not fit."""
    if not (size := least_bytes(recipe)):
        return
    rows = recipe.num_samples
    what = f"A table of {rows:,} rows of {recipe.seq_len:,} tokens, at {size:,} bytes or more,"
    for limit in ("max_table_bytes", "cache_size"):
        settings.enforce(limit, size, what)
    if size > (free := shutil.disk_usage(settings.cache_dir).free):
        raise Unavailable(
            f"{what} does not fit: the server's disk is full but for {free:,} bytes. Free some "
            "space, or run `calibfeed gc`, then try again."
        )


def _bytes_a_token(recipe: Recipe) -> int:
    return 4 if recipe.loss_mask is None else 5


class _Moment(NamedTuple):
    time: float
    tokens: int
    done: float | None  # The part of the whole build.


class Pace:
    """Takes the fold's counts, and reports them to the server with the rate and the time left."""

    def __init__(self, recipe: Recipe, settings: Settings, link: ServerLink) -> None:
        self._recipe, self._settings, self._link = recipe, settings, link
        self._started = time.monotonic()
        self._moments: collections.deque[_Moment] = collections.deque()
        self._demands: dict[int, Demand] = {}
        self._seconds_left: float | None = None
        self._warned: str | None = None

    def follow(self, source: int, demand: "Demand") -> None:
        """Gives the counts of a source that the fold has begun."""
        self._demands[source] = demand

    def lasts(self, seconds: float) -> bool:
        """Whether so much time is left or, if there is no telling, has passed."""
        elapsed = time.monotonic() - self._started
        if self._seconds_left is None:
            return elapsed >= seconds
        # The first moments say little, as the build has only begun to use all cores.
        return self._seconds_left >= seconds and elapsed >= seconds / 10

    def __call__(self, rows_kept: int, rows_read: int, tokens_kept: int) -> None:
        now = _Moment(time.monotonic(), tokens_kept, self._done(rows_kept))
        if rows_kept and (not self._moments or now.time - self._moments[-1].time > 0.05):
            self._moments.append(now)
        while len(self._moments) > 2 and now.time - self._moments[1].time > _WINDOW_SECONDS:
            self._moments.popleft()
        then = self._moments[0] if self._moments else now
        rate, self._seconds_left = 0.0, None
        if (seconds := now.time - then.time) >= _LEAST_SECONDS:
            rate = (now.tokens - then.tokens) / seconds
            if now.done is not None and then.done is not None and now.done > then.done:
                self._seconds_left = seconds * (1 - now.done) / (now.done - then.done)
        self._link(
            rows_kept,
            rows_read,
            stage=self._stage(now),
            tokens_kept=tokens_kept,
            tokens_per_second=rate,
            seconds_left=self._seconds_left,
        )

    def _done(self, rows_kept: int) -> float | None:
        shares = [demand.share_folded for demand in self._demands.values()]
        known = [share for share in shares if share is not None]
        # Sources that have not begun are taken to be as large as those that have.
        by_records = sum(known) / len(self._recipe.all_sources) if known == shares else None
        if not self._recipe.num_samples:
            return by_records
        return min(max(rows_kept / self._recipe.num_samples, by_records or 0.0), 1.0)

    def _stage(self, now: _Moment) -> str:
        """The stage for people. It names a limit that the build is on course to pass."""
        elapsed, settings = now.time - self._started, self._settings
        if elapsed < _SETTLED_SECONDS or self._seconds_left is None or not now.done:
            return "building"
        size = now.tokens * _bytes_a_token(self._recipe) / now.done
        forecasts = {
            "max_table_bytes": size,
            "cache_size": size,
            "max_build_seconds": elapsed + self._seconds_left,
        }
        for limit, value in forecasts.items():
            if value > getattr(settings, limit):
                flag = f"--{limit.replace('_', '-')}"
                if self._warned is None:
                    logs.event("build_may_pass", level=logging.WARNING, limit=flag, at=int(value))
                self._warned = flag
                return f"building, and on course to pass {flag}"
        return "building"
