"""`calibfeed ls`"""

import os

import click

from calibfeed.cli.output import echo, emit_json, print_table, size_text, summary, time_text
from calibfeed.cli.shared_options import json_option, server_options
from calibfeed.client import Client

_HEADERS = ("ID", "ROWS", "SEQ_LEN", "SIZE", "LAST USED", "PINNED", "TOKENIZER", "SOURCES")


@click.command()
@json_option
@server_options
def ls(client: Client, as_json: bool) -> None:
    """List the cached tables, the most recently used first.

    \b
    Example:
      calibfeed ls --server calib:50051
    """
    tables = [summary(dataset) for dataset in client.datasets()]
    if as_json:
        emit_json(tables)
    elif not tables:
        echo("The cache holds no tables. `calibfeed prepare` builds one.", err=True)
    else:
        rows = [
            (
                table["id"],
                table["num_rows"],
                table["seq_len"],
                size_text(table["size_bytes"]),
                time_text(table["last_used"]),
                "yes" if table["pinned"] else "no",
                _short(table["tokenizer"]),
                ", ".join(map(_short, table["sources"])),
            )
            for table in tables
        ]
        print_table(_HEADERS, rows)


def _short(location: str) -> str:
    return os.path.basename(location) if os.path.isabs(location) else location
