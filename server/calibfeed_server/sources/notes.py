"""What reading a source has to say in the report."""

import itertools
from dataclasses import dataclass, field

_MOST_SENTENCES = 20


@dataclass
class Notes:
    """Notes in the order in which they were made, each once."""

    sentences: list[str] = field(default_factory=list)
    read_as_cp1252: dict[str, None] = field(default_factory=dict)  # The names of those files.

    def add(self, sentence: str) -> None:
        if sentence not in self.sentences and len(self.sentences) < _MOST_SENTENCES:
            self.sentences.append(sentence)

    def update(self, later: "Notes") -> None:
        for sentence in later.sentences:
            self.add(sentence)
        self.read_as_cp1252 |= later.read_as_cp1252

    def since(self, earlier: "Notes") -> "Notes":
        """The notes that were added after these were equal to `earlier`."""
        count = len(self.read_as_cp1252) - len(earlier.read_as_cp1252)
        files = dict.fromkeys(itertools.islice(reversed(self.read_as_cp1252), count))
        return Notes(self.sentences[len(earlier.sentences) :], files)
