"""The keys of `generate`'s puts, which tell a rerun what the table already has.

A key reads "generate/1/PROMPTS/MODEL/SAMPLING/ROW/FACT". The 1 is the format's version, and the
next three are hashes. The put of the fact "answer" holds the row's answer, and its note and report
say whether that was cut. A table of an earlier release has an empty put for each cut instead, with
the cut as its fact.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from calibfeed.contract.errors import InvalidRequest

ANSWER = "answer"
CUT_BY_MAX_TOKENS, CUT_BY_SEQ_LEN = CUTS = ("cut_by_max_tokens", "cut_by_seq_len")

_START = "generate/1/"
_HASHED = ("other prompts", "another model", "other sampling options")


class PutKeys:
    """Makes and reads the keys of one set of prompts, model and sampling options."""

    def __init__(self, prompts: str, model: str, sampling: dict[str, Any]) -> None:
        self._hashes = [_hash(each) for each in (prompts, model, sampling)]

    def key(self, row: int, fact: str) -> str:
        return f"{_START}{'/'.join(self._hashes)}/{row}/{fact}"

    def rows_by_fact(self, keys: Iterable[str], name: str) -> dict[str, set[int]]:
        """Reads the keys of the table `name`. Raises if any is of another run."""
        rows = defaultdict[str, set[int]](set)
        for key in keys:
            parts = key.removeprefix(_START).split("/")
            if not key.startswith(_START) or len(parts) != len(_HASHED) + 2:
                raise taken(name, "rows that this generate did not put")
            *hashes, row, fact = parts
            if hashes != self._hashes:
                pairs = zip(_HASHED, hashes, self._hashes, strict=True)
                others = " and ".join(what for what, theirs, ours in pairs if theirs != ours)
                raise taken(name, f"answers from a run with {others}")
            rows[fact].add(int(row))
        return rows


def with_fact(key: str, fact: str) -> str:
    """The key of another fact of the same row."""
    return f"{key.rpartition('/')[0]}/{fact}"


def taken(name: str, by: str) -> InvalidRequest:
    """The error for a name whose table holds something else."""
    return InvalidRequest(
        f"The table {name!r} has {by}. Pass another name=, or remove it with `calibfeed rm`."
    )


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
