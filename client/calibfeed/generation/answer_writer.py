"""A writer that stores each answer together with how it ended, so that no stop can part them."""

from typing import Any

from calibfeed.generation.put_keys import CUT_BY_MAX_TOKENS, CUT_BY_SEQ_LEN, with_fact
from calibfeed.inspect.report import Report
from calibfeed.live.writers import Writer

# Every answer has a note, so that a server that knows no notes refuses the first one.
_ENDED = "ended"


class AnswerWriter(Writer):
    """The writer of `generate`'s table. It gives each put a note, which `Writer.put` does not."""

    def put_answer(self, record: dict[str, Any], key: str, *, cut: bool) -> Report:
        """Puts a prompt with its answer. `cut` says that the model's server stopped the answer."""
        return self._put([record], key, CUT_BY_MAX_TOKENS if cut else _ENDED)

    def facts(self) -> set[str]:
        """The keys of all puts, and for each note or cut a key that has it as its FACT.

        That is how earlier releases stored cuts, so `PutKeys.rows_by_fact` reads both alike.
        """
        found: set[str] = set()
        for message in self._listed():
            found.update(message.keys, (with_fact(key, CUT_BY_SEQ_LEN) for key in message.cut_keys))
            found.update(with_fact(key, note) for key, note in message.notes.items())
        return found
