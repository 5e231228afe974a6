"""One data file, wherever it lies. Readers know a file only through this."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO


@dataclass(frozen=True)
class Shard:
    name: str
    open: Callable[[], BinaryIO]  # Each call gives a new seekable reader.
    path: Path | None = None  # None for a remote file, of which little should be read.
    size: int = 0  # Of a remote file, in bytes.

    @classmethod
    def local(cls, name: str, path: Path) -> "Shard":
        return cls(name, functools.partial(_open, path), path)

    def stored_bytes(self) -> int:
        return self.path.stat().st_size if self.path else self.size

    def detached(self) -> "Shard":
        """The shard as it can be pickled. A remote one keeps only its name."""
        return Shard.local(self.name, self.path) if self.path else Shard(self.name, _closed)


def _open(path: Path) -> BinaryIO:
    return path.open("rb")


def _closed() -> BinaryIO:
    raise RuntimeError("A remote file cannot be opened while its records are parsed.")
