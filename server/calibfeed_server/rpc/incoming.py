"""Reads the messages that a caller streams to the server."""

import asyncio
import sys
from collections.abc import AsyncIterator
from typing import TypeVar

from calibfeed.contract.errors import Unavailable

T = TypeVar("T")

# A stream that has stalled would keep its scratch file, and any slot that it has, for ever.
STALL_SECONDS = 60.0


async def next_piece(pieces: AsyncIterator[T]) -> T | None:
    """The next message of a caller's stream, or None at its end. Raises if the caller stalls."""
    try:
        if sys.version_info >= (3, 11):  # Before 3.12, `wait_for` makes a task for each message.
            async with asyncio.timeout(STALL_SECONDS):
                return await anext(pieces, None)
        return await asyncio.wait_for(anext(pieces, None), STALL_SECONDS)
    except asyncio.TimeoutError:
        raise Unavailable(f"The upload sent nothing for {STALL_SECONDS:g} s. Try again.") from None
