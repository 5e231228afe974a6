"""What the shelf says of one live table. All calls block."""

import errno
import functools
import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from calibfeed.contract.errors import CalibfeedError, NotFound
from calibfeed_server.store.digests import json_digest
from calibfeed_server.store.live import parts
from calibfeed_server.store.live.logs import Logs
from calibfeed_server.store.live.parts import InLog, Put, Read, part_name
from calibfeed_server.store.live.shelves import Draft, FolderShelf, Shelf, create

# What is fixed when a table is opened: its recipe, identity, model and the files of its tokenizer.
Terms = dict[str, Any]

# A bucket takes a round trip for each part.
_READ_AT_ONCE = 16


@dataclass(frozen=True)
class News:
    puts: list[Put] = field(default_factory=list)  # From the number that was asked for.
    sealed_as: str | None = None


class History:
    def __init__(self, shelf: Shelf, id: str) -> None:
        self.shelf, self.id = shelf, id
        self._logs = Logs(shelf, id) if isinstance(shelf, FolderShelf) else None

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
        found: list[Put] = []
        try:
            found = self._puts_from(first)
        except CalibfeedError:
            if self.is_open():
                raise
        # Asked last, since parts are removed only after this has become false.
        if not self.is_open():
            if (seal := self._seal()) is None:
                raise removed(self.id)
            return News([Put(**put) for put in seal["puts"][first:]], seal["table"])
        if found:
            self.shelf.settle(f"parts/{self.id}")
        return News(found)

    def body(self, number: int, put: Put) -> memoryview | None:
        """A known put's table and hashes, or None if they are missing or damaged."""
        return parts.read_body(self._place_of(number)[0], put)

    def damaged(self, number: int) -> CalibfeedError:
        """The error for a known put that has no `body`."""
        return parts.damaged(self._place_of(number)[1])

    def draft(self, data: bytes) -> Draft:
        return self.shelf.draft(f"parts/{self.id}", data)

    def would_log(self, draft: Draft) -> bool:
        """Whether this part, if it came next, would go into a log. It does not block."""
        return self._logs is not None and self._logs.would_log(draft)

    def add(self, number: int, draft: Draft) -> bool:
        """Makes a part the table's next one. False if another was first, or the table is gone."""
        logs = self._logs
        added = logs.add(number, draft) if logs else draft.place(parts.file_name(number))
        return self._stays_open() and added

    def close_log_file(self) -> None:
        """Closes the file that `add` keeps open for the next put. A removed one frees its room."""
        if self._logs:
            self._logs.close_file()

    def _stays_open(self) -> bool:
        """Whether the table is still open after a write. If not, it removes what was written."""
        if not (is_open := self.is_open()):
            self.clear()
        return is_open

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

    def _puts_from(self, first: int) -> list[Put]:
        listed = self._count_parts() if first == 0 else 0
        with ThreadPoolExecutor(_READ_AT_ONCE) as pool:
            ahead, found = list(pool.map(self._part, range(listed))), []
            for number in itertools.count(first):
                part = (ahead[number] if number < listed else None) or self._part(number)
                # A power cut ends all servers of a machine, so only a first read can meet its
                # traces. Later, an entry without a marker is one that is about to get it.
                if not part and first == 0:
                    part = self._recovered(number, is_last=number >= listed)
                if not part:
                    break
                if isinstance(part, InLog) and self._logs:
                    self._logs.note(number, part)
                found.append(part)
            if len(found) < listed:
                raise parts.damaged(part_name(self.id, len(found)))
            return list((pool.map if listed else map)(self._put, itertools.count(first), found))

    def _recovered(self, number: int, *, is_last: bool) -> Put | InLog | None:
        """The part of a put that lay in a log without a marker, if there is such a put."""
        try:
            found = self._logs and self._logs.recover(number)
        except OSError as error:
            if not (is_last and error.errno in (errno.ENOSPC, errno.EDQUOT)):
                raise
            return None  # The puts before it can be read, and the next put or seal recovers it.
        return self._part(number) if found and self._stays_open() else None

    def _part(self, number: int) -> Put | InLog | None:
        name = part_name(self.id, number)
        return parts.read_part(functools.partial(self.shelf.read, name), name)

    def _put(self, number: int, part: Put | InLog) -> Put:
        """The description of a put, from its log if its part is only a marker."""
        put = part if isinstance(part, Put) else parts.read_part(*self._place_of(number))
        if not isinstance(put, Put):
            raise self.damaged(number)
        return put

    def _place_of(self, number: int) -> tuple[Read, str]:
        """What reads a known put, and the name of the file that holds it."""
        name = part_name(self.id, number)
        logged = self._logs and self._logs.place_of(number)
        return logged or (functools.partial(self.shelf.read, name), name)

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
