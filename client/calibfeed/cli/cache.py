"""The commands that look after the cache: `ls`, `rm`, `pin` and `gc`."""

import dataclasses
import os

import click

from calibfeed.cli.output import (
    echo,
    emit_json,
    print_table,
    size_text,
    summary,
    tags_text,
    time_text,
)
from calibfeed.cli.shared_options import client_command, parsed_by
from calibfeed.client import Client
from calibfeed.contract.sizes import parse_size

_HEADERS = (
    *("ID", "ROWS", "SEQ_LEN", "FIT", "SEED", "NAMES"),
    *("SIZE", "LAST USED", "PINNED", "TOKENIZER", "SOURCES", "TAGS"),
)


@client_command
@click.option(
    "--tag",
    "tags",
    multiple=True,
    metavar="KEY[=VALUE]",
    help="Only tables with this tag. Repeat it for those with several.",
)
def ls(client: Client, tags: tuple[str, ...], as_json: bool) -> None:
    """List the cached tables, the most recently used first.

    \b
    Examples:
      calibfeed ls --server calib:50051
      calibfeed ls --tag owner=ops
    """
    wanted = {key: value if sign else None for key, sign, value in (t.partition("=") for t in tags)}
    tables = [summary(dataset) for dataset in client.datasets(tags=wanted)]
    if as_json:
        emit_json(tables)
    elif tags and not tables:
        echo(f"No table has {' and '.join(tags)}.", err=True)
    elif not tables:
        echo("The cache holds no tables. `calibfeed prepare` builds one.", err=True)
    else:
        rows = [
            (
                table["id"],
                table["num_rows"],
                table["seq_len"],
                table["fit"],
                str(table["seed"]),
                ",".join(table["names"]) or "-",
                size_text(table["size_bytes"]),
                time_text(table["last_used"]),
                "yes" if table["pinned"] else "no",
                _short(table["tokenizer"]),
                ", ".join(map(_short, table["sources"])),
                tags_text(table["tags"]),
            )
            for table in tables
        ]
        print_table(_HEADERS, rows)


def _short(location: str) -> str:
    return os.path.basename(location) if os.path.isabs(location) else location


@client_command
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@click.option(
    "--uploads", is_flag=True, help="Also remove the files that were sent as its sources."
)
def rm(client: Client, ids: tuple[str, ...], uploads: bool, as_json: bool) -> None:
    """Remove tables, with their names. An ID may be a name or a unique prefix.

    Reads that have begun still finish.

    \b
    Example:
      calibfeed rm 3fa9 c41d
    """
    removed: list[str] = []
    names: dict[str, str] = {}
    try:
        for id in dict.fromkeys(ids):
            if id in names:  # It went with another name of its table.
                continue
            removed.append(gone := client.remove(id, uploads=uploads))
            names |= dict.fromkeys(gone.names, gone)
            if not as_json:
                noun = "name" if len(gone.names) == 1 else "names"
                along = f", and its {noun} {', '.join(gone.names)}" if gone.names else ""
                echo(f"Removed {gone}{along}.")
    finally:
        # After an error, too, the caller needs to know what is gone.
        if as_json and removed:
            emit_json({"removed": removed, **({"names": names} if names else {})})


@client_command
@click.argument("id")
@click.option("--undo", is_flag=True, help="Remove the pin.")
def pin(client: Client, id: str, undo: bool, as_json: bool) -> None:
    """Keep a table from eviction. ID may be a name or a unique prefix.

    \b
    Examples:
      calibfeed pin 3fa9
      calibfeed pin 3fa9 --undo
    """
    dataset = client.pin(id, pinned=not undo)
    if as_json:
        emit_json(summary(dataset))
    elif dataset.permanent:
        echo(f"{dataset.id} cannot be built again, so it stays until `calibfeed rm`.")
    else:
        echo(f"{'Pinned' if dataset.pinned else 'Unpinned'} {dataset.id}.")


@client_command
@click.option(
    "--max-size",
    type=parsed_by(parse_size),
    metavar="SIZE",
    help="The size to shrink to, such as 20GiB. Default: the server's --cache-size.",
)
def gc(client: Client, max_size: int | None, as_json: bool) -> None:
    """Shrink the cache.

    Leftovers go first, then the least recently used tables and uploads. Pinned, named, imported
    and sealed tables stay.

    \b
    Example:
      calibfeed gc --max-size 20GiB
    """
    done = client.gc(max_bytes=max_size)
    if as_json:
        emit_json(dataclasses.asdict(done))
        return
    echo(
        f"Tables removed: {len(done.dataset_ids)}. Uploads removed: {done.uploads}. "
        f"Freed {size_text(done.freed_bytes)}; {size_text(done.used_bytes)} is in use."
    )
    if max_size is not None and done.used_bytes > max_size:
        echo("What is left is pinned, named, imported, sealed or in use.", err=True)
