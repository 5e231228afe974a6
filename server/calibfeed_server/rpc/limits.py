"""Limits on how many calls of a kind may be open at once."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from calibfeed_server.runtime.settings import Settings


@dataclass
class OpenCalls:
    """Counts the calls inside its `with` block, and refuses one beyond the setting `limit`."""

    settings: Settings
    limit: str
    what: str
    count: int = 0

    def __enter__(self) -> None:
        self.settings.enforce(self.limit, self.count + 1, f"The number of {self.what}")
        self.count += 1

    def __exit__(self, *_: object) -> None:
        self.count -= 1

    @contextlib.contextmanager
    def uncounted_after(self, seconds: float) -> Iterator[None]:
        """Gives a call's slot to others for as long as this block lasts beyond `seconds`."""
        released = False

        def release() -> None:
            nonlocal released
            released = True
            self.count -= 1

        timer = asyncio.get_running_loop().call_later(seconds, release)
        try:
            yield
        finally:
            timer.cancel()
            self.count += released
