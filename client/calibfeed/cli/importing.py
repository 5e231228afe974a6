"""`calibfeed import`"""

import click

from calibfeed.cli.output import echo, emit_json, summary
from calibfeed.cli.shared_options import client_command
from calibfeed.client import Client
from calibfeed.contract.plurals import counted


@client_command
@click.argument("file")
@click.option(
    "--name",
    "names",
    multiple=True,
    metavar="NAME",
    help="A name in the place of those in the file. Repeat it for more.",
)
@click.option("--no-names", is_flag=True, help="Leave out the names in the file.")
@click.option("--move", is_flag=True, help="Take the names from the tables that have them.")
def import_(
    client: Client, file: str, names: tuple[str, ...], no_names: bool, move: bool, as_json: bool
) -> None:
    """Store a table that was exported as FILE.calibfeed, and print its id.

    It keeps its id, names and tags, and stays until `calibfeed rm`.

    \b
    Examples:
      calibfeed import support.calibfeed
      calibfeed import support.calibfeed --name theirs/support
    """
    if names and no_names:
        raise click.UsageError("--no-names cannot go with --name.")
    dataset = client.import_table(file, names=names if names or no_names else None, move=move)
    if as_json:
        emit_json({**summary(dataset), "cache_hit": dataset.cache_hit})
        return
    how = "there already" if dataset.cache_hit else "imported"
    named = f", as {', '.join(dataset.names)}" if dataset.names else ""
    echo(f"{counted(dataset.num_rows, 'row')}, {how}{named}.", err=True)
    echo(dataset.id)


import_.name = "import"
