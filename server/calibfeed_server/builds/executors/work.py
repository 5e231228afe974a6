"""A chunk on its way from the plan to the fold, and what is asked of the places that map it."""

import pickle
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from calibfeed.contract.errors import CalibfeedError
from calibfeed_server.pipeline.mapping import Mapped, Mapper
from calibfeed_server.pipeline.plan import Chunk
from calibfeed_server.sources.portions import with_portions
from calibfeed_server.sources.records import Run


@dataclass(eq=False)
class Work:
    """A chunk that has been read. Unless it is away or mapped, the fold maps it in its turn."""

    chunk: Chunk
    offered: bool = False  # It is given out only once.
    away: bool = False
    answer: bytes | bytearray | memoryview | None = None  # As `answer` below gives it.
    mapped_here: tuple[Mapped, bool] | None = None  # As `map_ahead` below gives it.
    error: CalibfeedError | None = None  # It fails the build, if the fold gets so far.
    ticket: int = 0  # By which the helpers know it, if they need a number.


class Helpers(Protocol):
    """Other processes that map chunks."""

    # The most that one chunk has cost the fold's memory while it waited for its turn.
    most_bytes: int
    # Whether the fold is to map later chunks itself, where it would wait for them.
    fold_maps: bool

    def width(self) -> int:
        """How many chunks can be mapped at once, the fold's own included."""

    def has_room(self, fold_waits: bool) -> bool:
        """Whether to give them another chunk now. A fold that waits leaves its core to them."""

    def has_spare_core(self) -> bool:
        """Whether they leave the fold a second core of this machine."""

    def submit(self, work: Work) -> None: ...

    def collect(self, soon: Iterable[Work], wait: bool) -> None:
        """Fills in the work that has come back. With `wait`, it may block for a moment.

        `soon` is the work in the order in which the fold will need it.
        """

    def close(self) -> None:
        """Ends the processes. No work is away afterwards."""


def request(mapper: Mapper, chunk: Chunk) -> bytes:
    """A chunk for another process, with whether this build has stopped trusting fastokens."""
    return pickle.dumps((chunk, mapper.contexts[0].encoder.mismatched), pickle.HIGHEST_PROTOCOL)


def answer(
    mapper: Mapper, requested: bytes | bytearray, portions: Sequence[Run | None] = ()
) -> bytes:
    """Maps the chunk of a `request`. `portions` are those of its `held_runs`."""
    chunk, mapper.contexts[0].encoder.mismatched = pickle.loads(requested)
    chunk = replace(chunk, records=with_portions(chunk.records, portions))
    return pickled(mapper, mapper(chunk))


def map_ahead(mapper: Mapper, work: Work) -> None:
    """Maps a chunk in this process before its turn, and notes whether fastokens was distrusted.

    That verdict and any error wait for the chunk's turn. A crash or a hang ends the build at once.
    """
    encoder = mapper.contexts[0].encoder
    before = encoder.mismatched
    try:
        work.mapped_here = mapper(work.chunk), encoder.mismatched
    except CalibfeedError as error:
        work.error = error
    encoder.mismatched = before


def pickled(mapper: Mapper, mapped: Mapped) -> bytes:
    """A chunk's result, with whether fastokens was distrusted by its end."""
    return pickle.dumps((mapped, mapper.contexts[0].encoder.mismatched), pickle.HIGHEST_PROTOCOL)
