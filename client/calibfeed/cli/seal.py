"""`calibfeed seal`"""

import click

from calibfeed.cli.output import echo, emit_json, summary
from calibfeed.cli.shared_options import client_command
from calibfeed.client import Client
from calibfeed.contract.plurals import counted


@client_command
@click.argument("name")
def seal(client: Client, name: str, as_json: bool) -> None:
    """End a live table. It takes no more puts, and its readers reach their end.

    \b
    Example:
      calibfeed seal rollouts
    """
    table = client.writer(name).seal()
    if as_json:
        emit_json(summary(table))
    else:
        echo(f"Sealed {name} as {table.id}, with {counted(table.num_rows, 'row')}.")
