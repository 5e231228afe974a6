"""Stops a chat template that loops."""

import functools
import signal
import threading
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from calibfeed_server.runtime.settings import Settings

T = TypeVar("T")


class _TimeIsUp(BaseException):
    """It is no Exception, since Jinja, transformers and our probes each catch those and go on."""


def _interrupt(*_: object) -> NoReturn:
    raise _TimeIsUp


@functools.cache
def _install_handler() -> None:
    signal.signal(signal.SIGVTALRM, _interrupt)


class RenderLimit:
    """Limits the CPU time of a rendering, so that a busy machine does not fail a sound template.

    Only the main thread gets signals, and that is where workers render.
    """

    def __init__(self, settings: Settings, template_name: str) -> None:
        self._settings = settings
        self._name = template_name
        self._running = False

    def run(self, render: Callable[..., T], /, *arguments: Any, **options: Any) -> T:
        if self._running or threading.current_thread() is not threading.main_thread():
            return render(*arguments, **options)
        _install_handler()
        self._running = True
        try:
            try:
                signal.setitimer(signal.ITIMER_VIRTUAL, self._settings.max_render_seconds)
                return render(*arguments, **options)
            finally:
                self._running = False
                signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        except _TimeIsUp:
            what = f"{self._name} may be in a loop: its time on one record, in seconds,"
            raise self._settings.exceeded("max_render_seconds", what) from None
