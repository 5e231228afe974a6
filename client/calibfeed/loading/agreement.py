"""`verify`: do all ranks read one table by one plan?"""

import itertools
import json
import os
from typing import Any

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.plan import Position
from calibfeed.loading.feed import Feed
from calibfeed.loading.options import LoaderOptions
from calibfeed.loading.ranks import find_rank, process_group

View = dict[str, Any]

_PLAN = ("dp_size", "batch_size", "layout", "tail", "order", "collate", "pad_to", "padding_side")
_MOST_SHOWN = 8

_calls = itertools.count()


def view(feed: Feed, options: LoaderOptions, start: Position) -> View:
    """What one rank is about to read, as plain values that the ranks can compare."""
    if feed.live:  # Other ranks may have opened the table after its seal.
        feed = feed.after_seal(feed.id) or feed
    names = (*_PLAN, "job", "task") if options.dynamic else _PLAN
    plan = {name: getattr(options, name) for name in names}
    plan["padding_side"] = options.padding_side or feed.manifest["model"]["padding_side"]
    if options.tail != "uneven":  # These promise all ranks the same number of steps.
        plan["the first step"] = start.step
    return {
        "table": f"{feed.id} (digest {feed.digest[:12]})",
        "plan": {**plan, "epoch": start.epoch, "row_offset": start.row_offset},
        "start": f"step {start.step}",
        "dp_rank": options.dp_rank,
        "unsplit": options.unsplit,
    }


def verify(own: View) -> None:
    distributed = process_group()
    if distributed is None:
        if (size := find_rank()[1]) > 1:
            raise InvalidRequest(
                f"verify() cannot reach the other ranks of {size}. Call "
                "torch.distributed.init_process_group() first."
            )
        return
    if problems := _compare(distributed, own):
        raise InvalidRequest(" ".join(["The ranks disagree.", *problems]))


def _compare(distributed: Any, own: View) -> list[str]:
    """Has rank 0 compare all views, and returns its findings on every rank.

    The ranks talk through the key-value store in which they met. A collective call under NCCL
    would use the current device, which is GPU 0 on every rank until the caller sets another.
    """
    rank, size = distributed.get_rank(), distributed.get_world_size()
    if distributed.get_backend() == "mpi":  # It has no such store, and needs no device.
        views: list[Any] = [None] * size
        distributed.all_gather_object(views, own)
        return disagreements(views)
    # torchrun keeps its store when it restarts the ranks.
    prefix = f"calibfeed/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_calls)}"
    store = distributed.PrefixStore(prefix, distributed.distributed_c10d._get_default_store())
    store.set(f"view/{rank}", json.dumps(own))
    if rank == 0:
        views = [json.loads(store.get(f"view/{each}")) for each in range(size)]
        store.set("problems", json.dumps(disagreements(views)))
    problems: list[str] = json.loads(store.get("problems"))
    store.set(f"told/{rank}", "")
    if rank == 0:  # The store may live in this process, which may be about to end.
        store.wait([f"told/{each}" for each in range(size)])
    return problems


def disagreements(views: list[View]) -> list[str]:
    """Describes how the ranks' views differ, in sentences that are the same on every rank."""
    if all(view["unsplit"] for view in views) and len({view["table"] for view in views}) > 1:
        return []  # Each rank brought its own data, and said so.
    problems = []
    if sides := _sides({rank: view["table"] for rank, view in enumerate(views)}):
        problems.append(
            f"The data set is {sides}. Pass the same recipe on every rank, and calibfeed splits "
            "it. If each rank passes its own slice, the data is split twice: pass dp_size=1."
        )
    for name in dict.fromkeys(name for view in views for name in view["plan"]):
        if sides := _sides({rank: view["plan"].get(name) for rank, view in enumerate(views)}):
            problems.append(f"{name} is {sides}; it must be the same on all.")
    return problems or _group_problems(views)


def _group_problems(views: list[View]) -> list[str]:
    starts: dict[int, dict[int, str]] = {}
    for rank, view in enumerate(views):
        starts.setdefault(view["dp_rank"], {})[rank] = view["start"]
    problems = [
        f"Ranks of dp_rank={dp_rank} start at {sides}. Load the same state on each."
        for dp_rank, group in starts.items()
        if (sides := _sides(group))
    ]
    # With more shares than ranks, other launches must be reading the rest.
    dp_size = views[0]["plan"]["dp_size"]
    if dp_size <= len(views) and (unread := [r for r in range(dp_size) if r not in starts]):
        problems.append(f"No rank has dp_rank {_listed(unread)}, of dp_size={dp_size}.")
    return problems


def _sides(values: dict[int, Any]) -> str:
    """Who holds which value; empty if all hold the same."""
    holders: dict[Any, list[int]] = {}
    for rank, value in values.items():
        holders.setdefault(value, []).append(rank)
    sides = [f"{value} on rank {_listed(ranks)}" for value, ranks in holders.items()]
    return _listed(sides, " and ") if len(sides) > 1 else ""


def _listed(items: list[Any], separator: str = ", ") -> str:
    more = f" and {len(items) - _MOST_SHOWN} more" if len(items) > _MOST_SHOWN else ""
    return separator.join(map(str, items[:_MOST_SHOWN])) + more
