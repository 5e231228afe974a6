"""What a rank says of its launch in a Prepare, and the note that it may get in return."""

import contextlib
import re
from dataclasses import dataclass

FORMAT_VERSION = 1
# A note that starts so matters only to a loader that splits the table, so a client holds it back.
OTHER_TABLE = "Ranks of one launch got different tables"

_FORM = re.compile(
    rf"{FORMAT_VERSION} ([0-9a-f]{{64}}) ([0-9]{{1,9}}) ([0-9a-f]{{1,32}}) ([0-9.]{{1,16}}|inf)"
)


@dataclass(frozen=True)
class Launch:
    key: str  # A SHA-256 of the launch's identity and of the recipe.
    rank: int
    process: str  # Tells a rank's later process from its first.
    age: float  # Seconds since the launcher started these ranks; infinite if that is unknown.

    def encode(self) -> str:
        return f"{FORMAT_VERSION} {self.key} {self.rank} {self.process} {self.age:.3f}"

    @classmethod
    def decode(cls, text: str) -> "Launch | None":
        """None for an empty text or another format, since a table does not depend on it."""
        with contextlib.suppress(ValueError):
            if found := _FORM.fullmatch(text):
                return cls(found[1], int(found[2]), found[3], float(found[4]))
        return None
