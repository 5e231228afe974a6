"""The commands that label tables: `name` and `tag`."""

import click

from calibfeed.cli.output import echo, emit_json, summary, tags_text
from calibfeed.cli.shared_options import client_command, parse_tags
from calibfeed.client import Client


@client_command
@click.argument("table", required=False)
@click.argument("name", required=False)
@click.option("--move", is_flag=True, help="Take NAME from the table that has it.")
@click.option("--remove", metavar="NAME", help="Remove this name. Its table stays.")
def name(
    client: Client,
    table: str | None,
    name: str | None,
    move: bool,
    remove: str | None,
    as_json: bool,
) -> None:
    """Give a table a name, move a name, or remove one.

    TABLE is a name, an id or a unique prefix. A named table is not evicted.

    \b
    Examples:
      calibfeed name 3fa9 support/v3
      calibfeed name support/v3 support/latest --move
      calibfeed name --remove support/v2
    """
    if remove is not None and table is None and not move:
        id = client.remove_name(remove)
        if as_json:
            return emit_json({"id": id, "removed": remove})
        return echo(f"Removed the name {remove} from {id}.")
    if remove is not None or table is None or name is None:
        raise click.UsageError("Pass either TABLE and NAME, or only --remove NAME.")
    dataset = client.name(table, name, move=move)
    return emit_json(summary(dataset)) if as_json else echo(f"{name} is {dataset.id}.")


@client_command
@click.argument("table")
@click.argument("tags", metavar="[KEY=VALUE]...", nargs=-1, callback=parse_tags)
@click.option("--remove", multiple=True, metavar="KEY", help="Remove this tag. Repeat it for more.")
def tag(
    client: Client, table: str, tags: dict[str, str], remove: tuple[str, ...], as_json: bool
) -> None:
    """Set or remove tags of a table, and print those that it has.

    \b
    Examples:
      calibfeed tag support/v3 owner=ops stage=review
      calibfeed tag support/v3 --remove stage
    """
    dataset = client.tag(table, {**tags, **dict.fromkeys(remove)})
    if as_json:
        emit_json(summary(dataset))
    else:
        echo(f"{dataset.id} has {tags_text(dataset.tags) or 'no tags'}.")
