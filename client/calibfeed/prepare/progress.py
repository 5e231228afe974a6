"""What a person sees of an upload and a build."""

import logging
import os
import sys
from datetime import timedelta
from typing import Any

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.plurals import counted
from calibfeed.contract.terminal import printable


def speaks_for_the_job() -> bool:
    """Whether this is the rank that reports. Ranks share a terminal or a log, so one does."""
    from calibfeed.loading.ranks import find_rank

    try:
        return find_rank()[0] == 0
    except InvalidRequest:
        # The loader reports a wrong rank. Preparing does not depend on it.
        return True


def warn(message: str) -> None:
    """Logs a warning, on one rank of the job."""
    if speaks_for_the_job():
        logging.getLogger("calibfeed").warning("calibfeed: %s", printable(message))


class Progress:
    """A bar on standard error if that is a terminal. It appears at the first news, and vanishes."""

    def __init__(self) -> None:
        on_terminal = sys.stderr is not None and sys.stderr.isatty()
        self._wanted = on_terminal and os.environ.get("TERM") != "dumb" and speaks_for_the_job()
        self._bar: Any = None
        self._task: Any = None
        self._stage = ""
        self._sent = self._to_send = 0

    def begin_upload(self, size: int) -> None:
        self._sent, self._to_send = 0, size
        self.sent(0)

    def sent(self, size: int) -> None:
        self._sent += size
        detail = f"{self._sent / 1e6:,.1f} of {self._to_send / 1e6:,.1f} MB"
        self._show("uploading", self._sent, self._to_send, detail)

    def building(
        self,
        stage: str,
        kept: int,
        wanted: int,
        read: int,
        rate: float = 0.0,
        left: float | None = None,
    ) -> None:
        """Shows a build's counts, its tokens a second, and the seconds that are left."""
        rows = f"{kept:,} of {counted(wanted, 'row')}" if wanted else counted(kept, "row")
        detail = f"{rows}, {counted(read, 'record')} read" if read else ""
        if rate:
            detail += f", {_tokens(rate)} tokens/s"
        if left is not None:
            detail += f", {timedelta(seconds=round(left))} left"
        self._show(printable(stage), kept, wanted if read else 0, detail)

    def close(self) -> None:
        self._wanted = False
        if self._bar is not None:
            self._bar.stop()

    def _show(self, stage: str, done: int, total: int, detail: str) -> None:
        if not self._wanted:
            return
        if self._bar is None:
            self._bar = _start_bar()
        if stage != self._stage or self._task is None:
            if self._task is not None:
                self._bar.remove_task(self._task)
            self._stage = stage
            self._task = self._bar.add_task(stage, total=total or None, detail=detail)
        self._bar.update(self._task, completed=done, total=total or None, detail=detail)


def _tokens(count: float) -> str:
    return f"{count / 1e6:,.1f}M" if count >= 1e6 else f"{count:,.0f}"


def _start_bar() -> Any:
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("calibfeed: {task.description}", markup=False),
        progress.BarColumn(bar_width=24),
        progress.TextColumn("{task.fields[detail]}", markup=False),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        # The streams are the caller's.
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bar.start()
    return bar
