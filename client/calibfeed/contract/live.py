"""What both ends know of a live table: how it is recognised, and what cannot be asked of it."""

from collections.abc import Mapping
from typing import Any

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.options import changed_options
from calibfeed.contract.plan import Plan
from calibfeed.contract.recipe import Source

_DIGEST_START = "live-"

# A writer's recipe has these values, and a caller may set none of these options.
FIXED_OPTIONS: Mapping[str, Any] = {
    "shuffle": False,
    "skip": 0,
    "num_samples": None,
    "allow_fewer": False,
    "like": None,
    "compat": None,
}
# The options of a `Source` that say how records become rows.
_PUT_OPTIONS = ("text", "messages", "tools", "prompt_only", "filters", "as_chat", "system_prompt")


def live_digest(live_id: str) -> str:
    """What stands for the digest of a table whose file is not written yet."""
    return _DIGEST_START + live_id


def live_id_of(digest: str) -> str:
    return digest.removeprefix(_DIGEST_START)


def is_live_digest(digest: object) -> bool:
    return isinstance(digest, str) and digest.startswith(_DIGEST_START)


def refuse_option(name: str) -> InvalidRequest:
    return InvalidRequest(
        f"A live table keeps every row in the order of the puts, so it takes no {name}=. To choose "
        "or shuffle rows, seal it and prepare a recipe on Source('table://NAME')."
    )


def check_put_source(source: Source) -> None:
    if others := sorted(changed_options(source).keys() - set(_PUT_OPTIONS)):
        raise InvalidRequest(
            f"A put takes all of its records as they are, so its Source takes no {others[0]}=. It "
            f"may have {', '.join(_PUT_OPTIONS)}."
        )


def reads_live(plan: Plan) -> bool:
    """Whether a plan's batches are known before the table's row count is."""
    return plan.layout in ("strided", "dynamic") and plan.order == "stored"


def check_live_plan(plan: Plan) -> None:
    if not reads_live(plan):
        asked = f"order={plan.order!r}" if plan.order != "stored" else f"layout={plan.layout!r}"
        raise InvalidRequest(
            f"{asked} needs the table's row count, which a live table has only after its seal. "
            "Until then pass layout='strided' or layout='dynamic', with order='stored'."
        )


def check_plan(
    plan: Plan, manifest: Mapping[str, Any], embedded: bool, row_offset: int = 0
) -> None:
    """Refuses a plan that cannot read this table.

    A rank that comes after the seal must get what its group got before, so a sealed table takes
    all plans that it took while it was live. With those, a share may be empty. Embedded servers
    that have such a table share its cache folder, and so the ledger of a dynamic layout.
    """
    kind = manifest.get("origin", {}).get("kind")
    if kind == "live":
        check_live_plan(plan)
    elif not (kind == "sealed" and reads_live(plan) and row_offset <= manifest["num_rows"]):
        plan.check_server(embedded=embedded)
        plan.check_table(manifest["num_rows"], row_offset)
    if row_offset and not plan.elastic:
        plan.check_table(manifest["num_rows"], row_offset)
