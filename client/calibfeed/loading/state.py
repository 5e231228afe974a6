"""A loader's position as a plain dict, and back."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.live import check_plan, is_live_digest, live_id_of
from calibfeed.contract.options import option_names
from calibfeed.contract.plan import Plan, Position
from calibfeed.loading.feed import Feed

FORMAT_VERSION = 1


def encode_state(feed: Feed, plan: Plan, position: Position, job_token: str) -> dict[str, Any]:
    if plan.elastic:
        taken = position.row_offset + position.step * plan.batch_size * plan.dp_size
        position = Position(epoch=position.epoch, row_offset=_within(feed, taken))
    return {
        "format_version": FORMAT_VERSION,
        "dataset": feed.id,
        **_terms(feed, plan),
        **asdict(position),
        "job_token": job_token,
    }


def decode_state(state: Any, feed: Feed, plan: Plan) -> tuple[Position, str]:
    """The position and the job's token, if the state is of these rows and this plan."""
    _check_format(state)
    state = _across_seal(state, feed)
    differences = [
        f"{name} is {state.get(name)!r:.100} in the state and {value!r} in this loader"
        for name, value in _terms(feed, plan).items()
        if name in state and state[name] != value
    ]
    if differences:
        raise InvalidRequest(
            f"The state of {state.get('dataset')!s:.100} is from another data set or plan than "
            f"this loader of {feed.id}: {'; '.join(differences)}. Make the "
            "loader as it was when the state was saved. Only layout='strided', without "
            "order='longest_first', resumes at another dp_size or batch size."
        )
    if missing := encode_state(feed, plan, Position(), "").keys() - state.keys() - {"seed"}:
        raise _not_a_state(f"it lacks {', '.join(sorted(missing))}")
    for name in ("dataset", "job_token"):
        if not isinstance(state[name], str) or not state[name].isascii():
            raise _not_a_state(f"its {name} is {state[name]!r:.100}")
    position = Position(**{name: state[name] for name in option_names(Position)})
    check_plan(plan, feed.manifest, feed.connection.embedded, position.row_offset)
    return position, state["job_token"]


def _within(feed: Feed, rows: int) -> int:
    """A rank may be a step ahead of the rows that a live table has so far."""
    return rows if feed.live else min(rows, feed.num_rows)


def _across_seal(state: Mapping[str, Any], feed: Feed) -> Mapping[str, Any]:
    """The state with this feed's digest, if one is of a live table that was sealed as the other."""
    saved = state.get("digest")
    if feed.live == is_live_digest(saved):
        return state
    live_id, digest = (feed.id, saved) if feed.live else (live_id_of(str(saved)), feed.digest)
    if (sealed := feed.after_seal(live_id)) is None or sealed.digest != digest:
        return state
    offset = state.get("row_offset")
    moved = {"row_offset": min(offset, sealed.num_rows)} if type(offset) is int else {}
    return {**state, "digest": feed.digest, **moved}


def _terms(feed: Feed, plan: Plan) -> dict[str, Any]:
    """All that decides what a position means. The table's id does not: its digest does.

    A static step means the same on every rank, so a state that rank 0 saved serves them all.
    """
    names = ["layout", "order"]
    if not plan.elastic:
        names += ["dp_size", "batch_size", "tail"]
    if plan.dynamic:
        names += ["job", "task", "dp_rank"]
    # The recipe's seed draws the shuffled order. States of the first release do not have it.
    seed = {"seed": feed.manifest["recipe"]["seed"]} if plan.order == "shuffled" else {}
    return {"digest": feed.digest, **seed} | {name: getattr(plan, name) for name in names}


def _check_format(state: Any) -> None:
    if not isinstance(state, Mapping):
        raise _not_a_state(f"it is a {type(state).__name__}")
    version = state.get("format_version")
    if type(version) is not int or version < 1:
        raise _not_a_state(f"its format_version is {version!r:.100}")
    if version > FORMAT_VERSION:
        raise InvalidRequest(
            f"The state has format version {version}, and this client reads up to "
            f"{FORMAT_VERSION}. Upgrade calibfeed."
        )


def _not_a_state(reason: str) -> InvalidRequest:
    return InvalidRequest(f"This is not a loader's state: {reason}. Pass what state_dict() gave.")
