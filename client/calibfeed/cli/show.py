"""`calibfeed show`"""

import click

from calibfeed.cli.output import echo, emit_json, size_text, summary
from calibfeed.cli.shared_options import json_option, server_options
from calibfeed.client import Client
from calibfeed.dataset import Dataset
from calibfeed.recipe_files.record import resolved_document
from calibfeed.recipe_files.storage import to_yaml


@click.command()
@click.argument("id")
@click.option("--recipe", is_flag=True, help="Print the resolved recipe, as a recipe file.")
@json_option
@server_options
def show(client: Client, id: str, recipe: bool, as_json: bool) -> None:
    """Describe a table. ID may be a unique prefix.

    \b
    Examples:
      calibfeed show 3fa9
      calibfeed show 3fa9 --recipe > calibration.yaml
    """
    dataset = client.dataset(id)
    if recipe:
        _show_recipe(dataset, as_json)
    elif as_json:
        emit_json({**summary(dataset), "report": dataset.report, "manifest": dataset.manifest})
    else:
        _show_overview(dataset)


def _show_recipe(dataset: Dataset, as_json: bool) -> None:
    document = resolved_document(dataset.manifest)
    if as_json:
        emit_json(document)
    else:
        echo(to_yaml(document).rstrip("\n"))


def _show_overview(dataset: Dataset) -> None:
    facts = summary(dataset)
    size = size_text(dataset.size_bytes) + (", pinned" if dataset.pinned else "")
    echo(f"{dataset.id}: {dataset.num_rows:,} rows of up to {facts['seq_len']:,} tokens, {size}")
    echo(f"Tokenizer: {facts['tokenizer']}")
    echo(str(dataset.report))
