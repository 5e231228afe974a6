"""The tables that a recipe names in `exclude`, during its build."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import Any

from calibfeed.contract.errors import InvalidRequest, NotFound
from calibfeed_server.store import origins
from calibfeed_server.store.local.cache import Cache
from calibfeed_server.store.local.readers import Opened
from calibfeed_server.store.record_hashes import HASHES_FILE

# What a resolved recipe needs of a manifest to build its table again.
_TO_REBUILD = ("id", "recipe", "identity", "files")


@contextlib.asynccontextmanager
async def excluded_tables(cache: Cache, ids: Sequence[str]) -> AsyncIterator[list[Opened]]:
    """Opens the tables, and keeps them from eviction."""
    async with contextlib.AsyncExitStack() as stack:
        tables = []
        for id in ids:
            try:
                tables.append(await stack.enter_async_context(cache.reading(id)))
            except NotFound as error:
                raise NotFound(f"exclude= needs a table that is not there. {error}") from None
            if HASHES_FILE not in tables[-1].manifest["files"]:
                raise InvalidRequest(
                    f"exclude= names {id}, which an earlier calibfeed built without hashes of its "
                    "records. Take its holdout(), or prepare its recipe without the 'recorded' "
                    "section and exclude that table."
                )
        yield tables


def facts_of(tables: Sequence[Opened]) -> dict[str, Any]:
    """What the new table's manifest keeps of them, so that its recipe works without them.

    It is one list, in which a table comes after those that it excludes. Nested lists would double
    with each holdout of a holdout. A table that cannot be built again is left out.
    """
    kept = {
        manifest["id"]: {key: manifest[key] for key in _TO_REBUILD}
        for table in tables
        if not origins.kind_of(table.manifest)
        for manifest in (*table.manifest.get("excluded", ()), table.manifest)
    }
    return {"excluded": list(kept.values())} if kept else {}
