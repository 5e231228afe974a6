"""What reading a source has to say in the report."""

import itertools
from dataclasses import dataclass, field

_MOST_SHOWN = 20


@dataclass
class Notes:
    """Notes in the order in which they were made, each once."""

    sentences: dict[str, None] = field(default_factory=dict)
    read_as_cp1252: dict[str, None] = field(default_factory=dict)  # The names of those files.

    def update(self, later: "Notes") -> None:
        self.sentences |= later.sentences
        self.read_as_cp1252 |= later.read_as_cp1252

    def since(self, earlier: "Notes") -> "Notes":
        """The notes added since `earlier`. They are sorted, as threads may have made them."""
        return Notes(
            _added(self.sentences, earlier.sentences),
            _added(self.read_as_cp1252, earlier.read_as_cp1252),
        )

    def shown(self) -> list[str]:
        """The sentences that the report has room for."""
        return sorted(itertools.islice(self.sentences, _MOST_SHOWN))


def _added(now: dict[str, None], before: dict[str, None]) -> dict[str, None]:
    return dict.fromkeys(sorted(itertools.islice(reversed(now), len(now) - len(before))))
