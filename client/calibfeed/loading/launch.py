"""The launch that this process is a rank of, and what the server has said of its other ranks.

A Prepare names the launch, and the server answers if another rank got another table. Only a loader
knows whether the ranks were meant to share one, so the answer is kept here until a loader is made.
"""

import collections
import hashlib
import json
import logging
import math
import os
import secrets
import time
from collections.abc import Iterable

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.terminal import printable
from calibfeed.contract.wire.launches import OTHER_TABLE, Launch
from calibfeed.loading.ranks import find_rank

# A requeued job keeps its id, and a cluster uses ids again.
_SLURM_JOB = ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_RESTART_COUNT")
_TORCHRUN = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT")
# A rank that prepares one recipe over and over soon has nothing more to tell the others.
_MOST_TOLD = 4

_PROCESS = secrets.token_hex(8)
_prepared: collections.Counter[str] = collections.Counter()  # By the key of launch and recipe.
_held_back: dict[str, str] = {}  # Notes, by the id of this rank's table.


class RankInLaunch:
    """This rank's part in comparing the tables of one recipe."""

    def __init__(self, identity: list[object], rank: int, recipe: bytes) -> None:
        self._key = hashlib.sha256(json.dumps(identity).encode() + recipe).hexdigest()
        self._rank = rank

    def encode(self) -> str:
        """The value of `PrepareRequest.launch`, as of now."""
        if _prepared[self._key] >= _MOST_TOLD:
            return ""
        return Launch(self._key, self._rank, f"{_PROCESS}{os.getpid():x}", _age()).encode()

    def got(self, table: str, notes: Iterable[str]) -> None:
        """Keeps the note on other ranks. A rank that prepares again expects a newer table."""
        _prepared[self._key] += 1
        for note in notes if _prepared[self._key] == 1 else ():
            if note.startswith(OTHER_TABLE):
                _held_back[table] = note


def find_launch() -> tuple[list[object], int] | None:
    """The launch's identity and this rank, if there are several ranks and they have an identity."""
    try:
        rank, size, _ = find_rank()
    except InvalidRequest:
        return None  # The loader reports a wrong rank.
    get = os.environ.get
    run_id, in_slurm = get("TORCHELASTIC_RUN_ID"), bool(get("SLURM_JOB_ID"))
    names: tuple[str, ...]
    if run_id and run_id != "none":  # That is torchrun's default.
        names = (*_SLURM_JOB, *_TORCHRUN)
    elif run_id and in_slurm:
        names = (*_SLURM_JOB, "SLURM_STEP_ID", *_TORCHRUN)
    elif in_slurm and get("SLURM_STEP_NUM_TASKS", "1") != "1":
        # A step of one task may be a shell, in which people start one run after another.
        names = (*_SLURM_JOB, "SLURM_STEP_ID")
    else:
        return None
    return ([size, *map(get, names)], rank) if size > 1 else None


def warn_of_other_tables(table: str) -> None:
    """Logs, once, that another rank got another table than this one. No other rank may know."""
    if note := _held_back.pop(table, None):
        logging.getLogger("calibfeed").warning("calibfeed: %s", printable(note))


def _age() -> float:
    """Seconds since torchrun started this set of workers, for each of which it makes a folder.

    Nothing else tells a run from an earlier one with the same run id.
    """
    try:
        attempt = os.path.dirname(os.path.dirname(os.environ["TORCHELASTIC_ERROR_FILE"]))
        return max(0.0, time.time() - os.stat(attempt).st_mtime)
    except (KeyError, OSError):
        return math.inf
