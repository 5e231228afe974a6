"""What the cache needs to know of live tables, whose code builds on it."""

from typing import Protocol

from calibfeed.contract.errors import InvalidRequest
from calibfeed_server.store.local.tables import Entry


class StillOpen(InvalidRequest):
    """A call needs all of a table's rows, and the table is live."""

    def __init__(self, id: str) -> None:
        super().__init__(
            f"The table {id} is live, and this needs all of its rows. Seal it first, with "
            "writer.seal() or `calibfeed seal`."
        )
        self.id = id


class LiveLink(Protocol):
    async def ids(self) -> list[str]:
        """The ids of the tables that are not sealed."""

    async def is_open(self, id: str) -> bool: ...

    async def sealed_as(self, id: str) -> str | None:
        """The id of the ordinary table that a live one has become."""

    async def entry(self, id: str) -> Entry | None:
        """Describes a table that is not sealed, as it is now."""

    async def sizes(self) -> dict[str, int]:
        """The bytes of each table that is not sealed."""
