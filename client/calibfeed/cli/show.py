"""`calibfeed show`"""

import dataclasses
import os
from collections.abc import Iterable

import click

from calibfeed.cli.output import echo, emit_json, summary
from calibfeed.cli.row_choice import Spans, chosen_rows, parse_rows
from calibfeed.cli.shared_options import client_command, parsed_by
from calibfeed.cli.show_text import print_overview, print_rows
from calibfeed.client import Client
from calibfeed.dataset import Dataset
from calibfeed.inspect.decoded_rows import Row
from calibfeed.inspect.output_files import written_aside
from calibfeed.inspect.page import render_page
from calibfeed.recipe_files.record import resolved_document
from calibfeed.recipe_files.storage import to_yaml

_USUAL_ROWS = 3
_USUAL_ROWS_OF_A_PAGE = 24


@client_command
@click.argument("id")
@click.option(
    "--rows",
    type=parsed_by(parse_rows),
    metavar="ROWS",
    help="Such as 0-4,17,500- or all or none. Default: the first few of each source.",
)
@click.option(
    "--source", type=click.IntRange(0), metavar="N", help="Count and show only source N's rows."
)
@click.option("--full", is_flag=True, help="Print long rows whole, as pages and JSON have them.")
@click.option("--html", metavar="FILE", help="Write it all as one self-contained page.")
@click.option("--overwrite", is_flag=True, help="Replace the page if it exists.")
@click.option("--recipe", is_flag=True, help="Print only the resolved recipe, as a recipe file.")
def show(
    client: Client,
    id: str,
    rows: Spans | None,
    source: int | None,
    full: bool,
    html: str | None,
    overwrite: bool,
    recipe: bool,
    as_json: bool,
) -> None:
    """Show a table's recipe, report, findings and rows. ID may be a name or a unique prefix.

    Each row is decoded, with its special tokens and loss mask marked, and names its records:
    a.jsonl[7] is that file's record 7, counted from 0.

    \b
    Examples:
      calibfeed show 3fa9
      calibfeed show 3fa9 --source 1 --rows 0-4 --full
      calibfeed show 3fa9 --html calibration.html
      calibfeed show 3fa9 --recipe > calibration.yaml
    """
    if recipe and (rows, source, html) != (None, None, None):
        raise click.UsageError("--recipe cannot go with --rows, --source or --html.")
    dataset = client.dataset(id)
    if recipe:
        return _show_recipe(dataset, as_json)
    shown = chosen_rows(dataset, rows, source, _USUAL_ROWS_OF_A_PAGE if html else _USUAL_ROWS)
    if html is not None:
        return _write_page(dataset, shown, html, overwrite, as_json)
    if as_json:
        facts = {**summary(dataset), "report": dataset.report, "manifest": dataset.manifest}
        return emit_json({**facts, "rows": list(map(dataclasses.asdict, shown))})
    print_overview(dataset)
    return print_rows(shown, full=full)


def _show_recipe(dataset: Dataset, as_json: bool) -> None:
    document = resolved_document(dataset.manifest)
    if as_json:
        emit_json(document)
    else:
        echo(to_yaml(document).rstrip("\n"))


def _write_page(
    dataset: Dataset, rows: Iterable[Row], path: str, overwrite: bool, as_json: bool
) -> None:
    with written_aside(path, overwrite=overwrite) as draft:
        draft.write_text(render_page(dataset.feed, rows), encoding="utf-8")
    if as_json:
        emit_json({"id": dataset.id, "path": os.path.abspath(os.path.expanduser(path))})
    else:
        echo(f"Wrote {path}.")
