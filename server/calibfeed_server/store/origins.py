"""Tables that no recipe can build again: imported ones, and sealed live ones.

Their manifest has an `origin`, whose `kind` is "imported" or "sealed". The store marks them as
*permanent*, and only `rm` removes a permanent table.
"""

from calibfeed.contract.errors import InvalidRequest, NotFound
from calibfeed_server.store.manifest import Manifest, table_digest

_REMEDIES = {
    "imported": "It was imported, so it cannot be built here: import its file again.",
    "sealed": "It was sealed from a live table, so only a backup or an export brings it back.",
}


def kind_of(manifest: Manifest) -> str | None:
    """How a table came to be, or None if it was built from its recipe."""
    return str(manifest["origin"]["kind"]) if "origin" in manifest else None


def first_of(manifest: Manifest) -> object:
    """The origin that a table had before it was first imported, if it had any."""
    return (
        manifest["origin"].get("first")
        if kind_of(manifest) == "imported"
        else manifest.get("origin")
    )


def note_key(id: str) -> list[str]:
    """The key of the memo's note of a table's kind, which outlives the table."""
    return ["origin", id]


def lost(id: str, kind: str) -> NotFound:
    return NotFound(
        f"There is no table {id} here: it was removed, or it is damaged, as the server's log "
        f"would say. {_REMEDIES[kind]}"
    )


def refuse_other_rows(earlier: Manifest, new: Manifest) -> None:
    if table_digest(earlier) != table_digest(new):
        raise InvalidRequest(
            f"There is already a table {new['id']} here, and it has other rows. It was left as it "
            f"is. If the new one is right, first run `calibfeed rm {new['id']}`."
        )
