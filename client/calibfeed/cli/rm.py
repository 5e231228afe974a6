"""`calibfeed rm`"""

import click

from calibfeed.cli.output import echo, emit_json
from calibfeed.cli.shared_options import json_option, server_options
from calibfeed.client import Client


@click.command()
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@json_option
@server_options
def rm(client: Client, ids: tuple[str, ...], as_json: bool) -> None:
    """Remove tables. An ID may be a unique prefix.

    Reads that have begun still finish.

    \b
    Example:
      calibfeed rm 3fa9 c41d
    """
    removed = []
    try:
        for id in dict.fromkeys(ids):
            removed.append(client.remove(id))
            if not as_json:
                echo(f"Removed {removed[-1]}.")
    finally:
        # After an error, too, the caller needs to know what is gone.
        if as_json and removed:
            emit_json({"removed": removed})
