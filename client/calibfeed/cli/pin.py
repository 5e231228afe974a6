"""`calibfeed pin`"""

import click

from calibfeed.cli.output import echo, emit_json, summary
from calibfeed.cli.shared_options import json_option, server_options
from calibfeed.client import Client


@click.command()
@click.argument("id")
@click.option("--undo", is_flag=True, help="Remove the pin.")
@json_option
@server_options
def pin(client: Client, id: str, undo: bool, as_json: bool) -> None:
    """Keep a table from eviction. ID may be a unique prefix.

    \b
    Examples:
      calibfeed pin 3fa9
      calibfeed pin 3fa9 --undo
    """
    dataset = client.pin(id, pinned=not undo)
    if as_json:
        emit_json(summary(dataset))
    else:
        echo(f"{'Pinned' if dataset.pinned else 'Unpinned'} {dataset.id}.")
