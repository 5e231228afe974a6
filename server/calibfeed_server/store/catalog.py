"""The names and tags of all tables: one small JSON document, which is replaced as a whole.

    {"format_version": 1, "names": {NAME: ID}, "tags": {ID: {KEY: VALUE}}}

It lies beside `tables/`, where no earlier calibfeed looks. Being one document, any change to it is
atomic, however many names it concerns.
"""

import functools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from calibfeed.contract.errors import InvalidRequest
from calibfeed_server.store.manifest import refuse_newer

CATALOG_FILE = "names.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Catalog:
    """One state of the document. Its dicts are shared between readers, so nobody changes them."""

    names: dict[str, str] = field(default_factory=dict)
    tags: dict[str, dict[str, str]] = field(default_factory=dict)

    @functools.cached_property
    def named(self) -> dict[str, list[str]]:
        """The sorted names of each id that has any."""
        found: dict[str, list[str]] = {}
        for name, id in sorted(self.names.items()):
            found.setdefault(id, []).append(name)
        return found

    def with_names(self, changes: dict[str, str | None]) -> "Catalog":
        """A copy in which these names have these ids. None removes a name."""
        return Catalog({name: id for name, id in (self.names | changes).items() if id}, self.tags)

    def with_tags(self, changes: dict[str, dict[str, str]]) -> "Catalog":
        """A copy in which these ids have just these tags."""
        return Catalog(self.names, {id: its for id, its in (self.tags | changes).items() if its})

    def encode(self) -> bytes:
        fields = {"format_version": FORMAT_VERSION, "names": self.names, "tags": self.tags}
        return json.dumps(fields, indent=1, sort_keys=True).encode()


Change = Callable[[Catalog], Catalog]


class CatalogFile(Protocol):
    """Where the document is kept. Calls block."""

    def read(self) -> Catalog: ...

    def update(self, change: Change) -> tuple[Catalog, Catalog]:
        """Makes a change atomically. Returns the states before and after it.

        `change` may be called more than once.
        """


@functools.lru_cache(maxsize=2)  # Nearly every call reads what the one before it did.
def decode(data: bytes | None, place: str) -> Catalog:
    """Parses the document that was read at `place`. None stands for one that is not there."""
    if data is None:
        return Catalog()
    try:
        fields = json.loads(data)
        refuse_newer(fields["format_version"], place, FORMAT_VERSION)
        catalog = Catalog(fields["names"], {id: dict(its) for id, its in fields["tags"].items()})
        intact = all(re.fullmatch("[0-9a-f]{32}", id) for id in catalog.names.values())
    except (ValueError, KeyError, TypeError, AttributeError):
        intact = False
    if not intact:
        raise InvalidRequest(
            f"{place}, which holds the names of the tables, is damaged. Mend it or restore it. "
            "Deleting it drops all names and tags, and no table."
        )
    return catalog
