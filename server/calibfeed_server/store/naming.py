"""The rules for giving a table names and tags: when a name may move, and how much may be kept."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from calibfeed.contract.errors import InvalidRequest, NotFound
from calibfeed.contract.names import MOST_NAMES, MOST_TAGS, check_name, check_tags
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.store.catalog import Catalog
from calibfeed_server.store.local.cache import Cache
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

    async def label(self, id: str, labels: Labels) -> Catalog:
        """Gives a table all of these labels or none. Returns all names and tags after that."""
        async with contextlib.AsyncExitStack() as stack:
            try:  # It is held, so that it is not evicted just before it has its name.
                await stack.enter_async_context(self._cache.reading(id))
            except NotFound:
                if not await self._cache.exists(id):
                    raise
            _, after = await self._cache.names.update(functools.partial(self._change, id, labels))
            if labels.names:
                await self._cache.ensure_shared(id)
        return after

    def _change(self, id: str, labels: Labels, now: Catalog) -> Catalog:
        changed = labels.applied(now, id, f"The table {id} stays in the cache under its id.")
        if id in changed.named and id not in now.named:
            self._check_room(now, changed, {})
        return changed

    async def check_import(self, id: str, size: int, labels: Labels) -> None:
        """Raises if a permanent table of this size could not be kept, or not have these labels."""
        now = await self._cache.names.read()
        changed = labels.applied(now, id, "Nothing was imported.")
        await self._cache.in_thread(self._check_room, now, changed, {id: Size(size, True)})

    def _check_room(self, before: Catalog, after: Catalog, added: dict[str, Size]) -> None:
        """Refuses a change that takes what cannot be evicted past a limit, or further past it."""
        sizes = self._cache.sizes()
        kept = _kept_bytes(after, sizes | added)
        if kept > _kept_bytes(before, sizes):
            what = f"The size of all named, imported and sealed tables, at {kept:,} bytes,"
            self._settings.enforce("max_named_bytes", kept, what)
            whole = "store_size" if self._settings.store else "cache_size"
            self._settings.enforce(whole, kept, what)


def _kept_bytes(catalog: Catalog, sizes: dict[str, Size]) -> int:
    return sum(size.bytes for id, size in sizes.items() if size.permanent or id in catalog.named)
