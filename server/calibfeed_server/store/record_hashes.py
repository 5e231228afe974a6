"""The file beside a table that says which records it was made from, without holding them.

After a header that ends in the format version, each record has three little-endian 64-bit hashes:
of its position, of its content, and of the part of that which is in the table (see `prompt_only`).
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from calibfeed.contract.errors import InvalidRequest

HASHES_FILE = "record_hashes.bin"
HASH_BYTES = 8
_HEADER = b"calibfeed recs 1"

Hashes = NDArray[np.uint64]


def write_hashes(folder: Path, hashes: bytes | bytearray) -> None:
    with hashes_writer(folder) as write:
        write(bytes(hashes))


@contextlib.contextmanager
def hashes_writer(folder: Path) -> Iterator[Callable[[bytes], object]]:
    """Opens the file, and gives a function that appends the hashes of further records."""
    with (folder / HASHES_FILE).open("wb") as file:
        file.write(_HEADER)
        yield file.write


def read_hashes(folder: Path) -> Hashes:
    """A row for each record of the table, with its three hashes."""
    data = (folder / HASHES_FILE).read_bytes()
    if not data.startswith(_HEADER):
        raise InvalidRequest(
            f"The table {folder.name} is of a newer calibfeed. Upgrade the server."
        )
    return np.frombuffer(data, "<u8", offset=len(_HEADER)).reshape(-1, 3)


class RecordSet:
    """The records of some tables. A record is among them if any of its hashes is."""

    def __init__(self, tables: Iterable[Hashes] = ()) -> None:
        self._sorted = np.concatenate([np.empty(0, np.uint64), *(each.ravel() for each in tables)])
        self._sorted.sort()

    def __bool__(self) -> bool:
        return bool(len(self._sorted))

    def holds(self, records: Hashes) -> NDArray[np.bool_]:
        """For each record, whether it is in the set."""
        found = self._sorted.searchsorted(records, "right") > self._sorted.searchsorted(records)
        return np.asarray(found.any(axis=-1))
