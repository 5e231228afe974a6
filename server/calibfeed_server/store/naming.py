"""The rules for giving a table names and tags: when a name may move, and how much may be kept."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.names import MOST_NAMES, MOST_TAGS, check_name, check_tags
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.store.catalog import Catalog
from calibfeed_server.store.local.cache import Cache
from calibfeed_server.store.local.live_link import StillOpen
from calibfeed_server.store.local.tables import Size


@dataclass(frozen=True)
class Labels:
    """What a caller asks for one table."""

    names: Sequence[str] = ()
    move: bool = False  # Whether a name may be taken from another table.
    tags: Mapping[str, str] = field(default_factory=dict)
    removed_tags: Sequence[str] = ()

    def __post_init__(self) -> None:
        check_tags(self.tags)
        for name in self.names:
            check_name(name)

    def applied(self, catalog: Catalog, id: str, outcome: str) -> Catalog:
        """The catalog with these labels on `id`. An error tells the caller the `outcome`."""
        for name in () if self.move else self.names:
            if (holder := catalog.names.get(name, id)) != id:
                raise InvalidRequest(
                    f"The name {name!r} belongs to another table, {holder}. {outcome} Choose "
                    "another name, or pass move=True (--move) to take this one."
                )
        tags = {**catalog.tags.get(id, {}), **self.tags}
        tags = {key: value for key, value in tags.items() if key not in self.removed_tags}
        changed = catalog.with_names(dict.fromkeys(self.names, id)).with_tags({id: tags})
        if len(tags) > MOST_TAGS or (self.names and len(changed.named[id]) > MOST_NAMES):
            raise InvalidRequest(
                f"A table may have {MOST_NAMES} names and {MOST_TAGS} tags, and {id} would have "
                "more. Remove some first."
            )
        return changed


class Naming:
    def __init__(self, settings: Settings, cache: Cache) -> None:
        self._settings = settings
        self._cache = cache

    async def label(self, id: str, labels: Labels) -> tuple[str, Catalog]:
        """Gives a table all of these labels or none. Returns its id, and all names and tags.

        After its seal, the labels for a live table go to the table that it has become.
        """
        async with contextlib.AsyncExitStack() as stack:
            is_live = False
            try:  # It is held, so that it is not evicted just before it has its name.
                id = (await stack.enter_async_context(self._cache.reading(id))).manifest["id"]
            except StillOpen:
                is_live = True
            change = functools.partial(self._change, id, labels, await self._live_sizes())
            _, after = await self._cache.names.update(change)
            if labels.names and not is_live:
                await self._cache.ensure_shared(id)
        if is_live and self._cache.live and (sealed := await self._cache.live.sealed_as(id)):
            await self._cache.names.move_all(id, sealed)  # The seal may have moved only the others.
            return sealed, await self._cache.names.read()
        return id, after

    def _change(self, id: str, labels: Labels, live: dict[str, Size], now: Catalog) -> Catalog:
        changed = labels.applied(now, id, f"The table {id} stays in the cache under its id.")
        if id in changed.named and id not in now.named:
            self._check_room(now, changed, live, {})
        return changed

    async def check_import(self, id: str, size: int, labels: Labels) -> None:
        """Raises if a permanent table of this size could not be kept, or not have these labels."""
        now = await self._cache.names.read()
        changed = labels.applied(now, id, "Nothing was imported.")
        live, added = await self._live_sizes(), {id: Size(size, True)}
        await self._cache.in_thread(self._check_room, now, changed, live, added)

    async def kept_bytes(self, but: str = "") -> int:
        """The size of all tables that cannot be evicted, without the one of the id `but`."""
        sizes = await self._cache.in_thread(self._cache.sizes) | await self._live_sizes()
        sizes.pop(but, None)
        return _kept_bytes(await self._cache.names.read(), sizes)

    def check_kept(self, kept: int) -> None:
        what = f"The size of all named, imported, live and sealed tables, at {kept:,} bytes,"
        self._settings.enforce("max_named_bytes", kept, what)
        self._settings.enforce("store_size" if self._settings.store else "cache_size", kept, what)

    async def _live_sizes(self) -> dict[str, Size]:
        sizes = await self._cache.live.sizes() if self._cache.live else {}
        return {id: Size(size, True) for id, size in sizes.items()}

    def _check_room(
        self, before: Catalog, after: Catalog, live: dict[str, Size], added: dict[str, Size]
    ) -> None:
        """Refuses a change that takes what cannot be evicted past a limit, or further past it."""
        sizes = self._cache.sizes() | live
        if (kept := _kept_bytes(after, sizes | added)) > _kept_bytes(before, sizes):
            self.check_kept(kept)


def _kept_bytes(catalog: Catalog, sizes: dict[str, Size]) -> int:
    return sum(size.bytes for id, size in sizes.items() if size.permanent or id in catalog.named)
