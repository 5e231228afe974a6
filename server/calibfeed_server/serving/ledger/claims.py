"""The dynamic layout's memory: `(job, task, epoch, dp_rank, step) -> batch`.

A claim never changes and never expires alone. A job expires whole, once no rank has asked for
`job_idle_seconds`.

tests/server/serving/ledger/test_ledger.py holds every implementation to the same behaviour.
"""

import abc
import json
from dataclasses import asdict, dataclass, replace

from cachetools import LRUCache

from calibfeed.contract.errors import CalibfeedError, InvalidRequest, LimitExceeded, NotFound
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.serving.ledger import tokens


@dataclass(frozen=True)
class Terms:
    """The parameters that decide which rows a batch holds. A task's first rank sets them."""

    dataset_id: str
    digest: str
    dp_size: int
    batch_size: int
    order: str
    batches: int  # 0 for a live table.

    def fits(self, held: "Terms") -> bool:
        """Whether batches mean the same. The id counts only if its recipe's seed shuffles them."""
        same_rows = replace(held, dataset_id=self.dataset_id)
        return self == (held if self.order == "shuffled" else same_rows)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Terms":
        return cls(**json.loads(text))


@dataclass(frozen=True, kw_only=True)
class Ask:
    job: str
    task: str
    epoch: int
    dp_rank: int
    step: int
    count: int  # The group's steps from `step` on.
    terms: Terms
    token: str  # The newest that this rank was given; empty if it has none.
    available: int | None = None  # How many batches there are so far, if not all of `terms`.
    growing: bool = False  # Whether more may come, as they do until a live table's end.

    @property
    def claimable(self) -> int:
        return self.terms.batches if self.available is None else self.available


@dataclass(frozen=True)
class Grant:
    token: str
    batches: list[int]  # Rising. Fewer than were asked for if the group has reached its end.
    new: int  # How many of them this call claimed.


@dataclass(frozen=True)
class Pass:
    task: str
    epoch: int
    terms: Terms
    claimed: dict[int, int]  # Batches, by dp_rank.


@dataclass(frozen=True)
class Job:
    name: str
    last_used: float
    expires: float
    passes: list[Pass]


class Ledger(abc.ABC):
    """Stores claims. Changes are atomic, also between servers; an outage raises Unavailable."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # By job, the last token of each of this server's series that no call is using.
        self._last_tokens: LRUCache[str, list[str]] = LRUCache(settings.max_jobs)

    async def claim(self, ask: Ask) -> Grant:
        """The group's batches at these steps: those it has, then the next unclaimed ones.

        Raises `lost` if the job never had the token or the group's earlier steps are not all there,
        `other_terms`, `full` or `newer`. A refusal changes nothing.
        """
        unused = self._last_tokens.setdefault(ask.job, [])
        last = unused.pop() if unused else tokens.first()
        grant, last = await self._claim(ask, last)  # After a failure, the series' end is unknown.
        unused.append(last)
        return grant

    @abc.abstractmethod
    async def _claim(self, ask: Ask, last: str) -> tuple[Grant, str]:
        """Makes the claims, and also returns the token to remember in the place of `last`.

        New claims get the token after `last` if its series ends there, else a first one.
        """

    @abc.abstractmethod
    async def jobs(self) -> list[Job]:
        """All jobs in the order of their names, each with its passes by task and epoch."""

    @abc.abstractmethod
    async def remove(self, job: str) -> None:
        """Forgets a job. Raises `unknown` if there is none of that name."""

    @abc.abstractmethod
    async def close(self) -> None: ...


def lost(ask: Ask) -> NotFound:
    return NotFound(
        f"The ledger does not hold the claims of job {ask.job!r} that dp_rank {ask.dp_rank} "
        f"relies on at step {ask.step}. The job has expired (--job-idle-seconds) or was removed, "
        "or the ledger was lost, was set back or is another server's (replicas need one --ledger). "
        "Going on could repeat or miss rows: restart every rank, under a new job name and "
        "without a saved state."
    )


class OtherTerms(InvalidRequest):
    held: Terms


def other_terms(ask: Ask, held: Terms) -> OtherTerms:
    differences = [
        f"{name} is {value!r} in the job and {getattr(ask.terms, name)!r} here"
        for name, value in asdict(held).items()
        if name != "batches" and value != getattr(ask.terms, name)
    ]
    refusal = OtherTerms(
        f"Task {ask.task!r} of job {ask.job!r} runs with other parameters: "
        f"{'; '.join(differences)}. Pass the job's, choose another job name, or remove it with "
        "`calibfeed jobs --remove NAME`."
    )
    refusal.held = held
    return refusal


def full(ask: Ask, settings: Settings) -> LimitExceeded:
    return settings.exceeded(
        "max_jobs", f"The number of unfinished dynamic jobs, with {ask.job!r},"
    )


def newer(version: int, known: int) -> CalibfeedError:
    return CalibfeedError(
        f"The ledger has format version {version}, and this server reads up to {known}. "
        "Upgrade the server."
    )


def unknown(job: str) -> NotFound:
    return NotFound(f"There is no job {job!r}. `calibfeed jobs` lists those in the ledger.")
