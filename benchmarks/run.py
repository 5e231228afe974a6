"""What every group is given."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Run:
    folder: Path
    corpus: Path
    repeats: int
    quick: bool

    def size(self, full: int) -> int:
        """A count of rows, streams or calls, which a quick run cuts down."""
        return max(2, full // 16) if self.quick else full

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.folder) as name:
            yield Path(name)
