"""What the shelf says of one live table. All calls block."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from calibfeed.contract.errors import NotFound
from calibfeed_server.store.digests import json_digest
from calibfeed_server.store.live import parts
from calibfeed_server.store.live.parts import Put, part_name
from calibfeed_server.store.live.shelves import Draft, Shelf, create

# What is fixed when a table is opened: its recipe, identity, model and the files of its tokenizer.
Terms = dict[str, Any]

# A bucket takes a round trip for each part.
_READ_AT_ONCE = 16


@dataclass(frozen=True)
class News:
    puts: list[Put] = field(default_factory=list)  # From the number that was asked for.
    sealed_as: str | None = None


@dataclass(frozen=True)
class History:
    shelf: Shelf
    id: str

    def begin(self, terms: Terms, files: dict[str, bytes]) -> None:
        for name, data in files.items():
            create(self.shelf, f"files/{self.id}/{name}", data)
        create(self.shelf, f"open/{self.id}", _encode({"terms": terms}))

    def terms(self) -> Terms | None:
        """The terms of the table, open or sealed, or None if there is no such table."""
        found = self._read(f"open/{self.id}") or self._seal()
        return found["terms"] if found else None

    def is_open(self) -> bool:
        return self.shelf.has(f"open/{self.id}")

    def since(self, first: int) -> News:
        """The puts from number `first` on. Raises NotFound if the table has been removed."""
        listed = self._count_parts() if first == 0 else 0
        with ThreadPoolExecutor(_READ_AT_ONCE) as pool:
            found = list(pool.map(self._put, range(listed)))
        while put := self._put(first + len(found)):
            found.append(put)
        # Asked last, since parts are removed only after this has become false.
        if not self.is_open():
            if (seal := self._seal()) is None:
                raise removed(self.id)
            return News([Put(**put) for put in seal["puts"][first:]], seal["table"])
        if None in found:
            raise parts.damaged(part_name(self.id, found.index(None)))
        if found:
            self.shelf.settle(f"parts/{self.id}")
        return News(list(filter(None, found)))

    def draft(self, data: bytes) -> Draft:
        return self.shelf.draft(f"parts/{self.id}", data)

    def add(self, number: int, draft: Draft) -> bool:
        """Makes a part the table's next one. False if another was first, or the table is gone."""
        if not draft.place(part_name(self.id, number).rpartition("/")[2]):
            return False
        if self.is_open():
            return True
        self.clear()  # The number may have been free only because a seal or `rm` took the parts.
        return False

    def record_seal(self, terms: Terms, puts: list[Put], table: str) -> None:
        kept = [vars(replace(put, digests=[])) for put in puts]
        seal = _encode({"terms": terms, "puts": kept, "table": table})
        create(self.shelf, f"sealed/{self.id}-{table}", seal)

    def clear(self) -> None:
        """Removes all but the record of a seal."""
        self.shelf.remove(f"open/{self.id}")
        self.shelf.remove_folder(f"parts/{self.id}")
        self.shelf.remove_folder(f"files/{self.id}")

    def _count_parts(self) -> int:
        names = self.shelf.names(f"parts/{self.id}")
        return max((int(name) + 1 for name in names if name.isdecimal()), default=0)

    def _put(self, number: int) -> Put | None:
        return parts.read_put(self.shelf, part_name(self.id, number))

    def _seal(self) -> dict[str, Any] | None:
        table = seals(self.shelf).get(self.id)
        return self._read(f"sealed/{self.id}-{table}") if table else None

    def _read(self, name: str) -> dict[str, Any] | None:
        if (data := self.shelf.read(name)) is None:
            return None
        try:
            found: dict[str, Any] = json.loads(data)
            parts.refuse_newer(found["format_version"], name)
            intact = found.pop("checksum") == json_digest(found)
        except (ValueError, KeyError, TypeError):
            intact = False
        if not intact:
            raise parts.damaged(name)
        return found


def seals(shelf: Shelf) -> dict[str, str]:
    """The table that each sealed live table has become, by the live table's id."""
    return {name[:32]: name[33:] for name in shelf.names("sealed")}


def removed(id: str) -> NotFound:
    return NotFound(f"There is no live table {id}. It has been removed, or is another server's.")


def _encode(content: dict[str, Any]) -> bytes:
    content = {"format_version": parts.FORMAT_VERSION, **content}
    return json.dumps({**content, "checksum": json_digest(content)}).encode()
