"""The dynamic layout's memory: `(job, task, epoch, dp_rank, step) -> batch`.

A claim never changes and never expires alone. A job expires whole, once no rank has asked for
`job_idle_seconds`. tests/serving/test_ledger.py holds every implementation to the same behaviour.
"""

from dataclasses import asdict, dataclass
from typing import Protocol

from calibfeed.errors import InvalidRequest, NotFound


@dataclass(frozen=True)
class Terms:
    """What a batch's number means. The first rank to join a task sets them."""

    dataset_id: str
    digest: str
    dp_size: int
    batch_size: int
    order: str
    batches: int


@dataclass(frozen=True, kw_only=True)
class Ask:
    job: str
    task: str
    epoch: int
    dp_rank: int
    step: int
    count: int  # The group's steps from `step` on.
    terms: Terms
    token: str  # The job's, as this rank was last told it; empty if it never was.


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


class Ledger(Protocol):
    """Each call is atomic, also between servers. One that cannot reach its store is Unavailable."""

    async def claim(self, ask: Ask) -> Grant:
        """The group's batches at these steps: those it has, then the next unclaimed ones.

        Raises `lost` if the token is not the job's or the group's earlier steps are not all there,
        `other_terms`, or LimitExceeded beyond `max_jobs`. A refusal changes nothing.
        """

    async def jobs(self) -> list[Job]:
        """By name; their passes by task and epoch."""

    async def remove(self, job: str) -> None:
        """Raises `unknown` if there is no such job."""

    async def close(self) -> None: ...


def lost(ask: Ask) -> NotFound:
    return NotFound(
        f"The ledger does not hold the claims of job {ask.job!r} that dp_rank {ask.dp_rank} "
        f"relies on at step {ask.step}. The job has expired (--job-idle-seconds) or was removed, "
        "or the ledger was lost or is another server's. Going on could repeat or miss rows: "
        "restart every rank, under a new job name and without a saved state."
    )


def other_terms(ask: Ask, held: Terms) -> InvalidRequest:
    differences = [
        f"{name} is {value!r} in the job and {getattr(ask.terms, name)!r} here"
        for name, value in asdict(held).items()
        if name != "batches" and value != getattr(ask.terms, name)
    ]
    return InvalidRequest(
        f"Task {ask.task!r} of job {ask.job!r} runs with other parameters: "
        f"{'; '.join(differences)}. Pass the job's, choose another job name, or remove it with "
        "`calibfeed jobs --remove NAME`."
    )


def unknown(job: str) -> NotFound:
    return NotFound(f"There is no job {job!r}. `calibfeed jobs` lists those in the ledger.")
