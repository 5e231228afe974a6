"""`calibfeed prepare`"""

import os
from dataclasses import replace
from typing import Any

import click

from calibfeed.cli.output import echo, emit_json, summary
from calibfeed.cli.recipe_options import ALL_ROWS, SOURCE_FLAGS, recipe_options
from calibfeed.cli.shared_options import client_command, parse_tags
from calibfeed.client import Client
from calibfeed.contract.plurals import counted
from calibfeed.contract.table_addresses import table_in
from calibfeed.inspect.report import Report
from calibfeed.recipe import Recipe, RecordedRecipe, Source
from calibfeed.recipe_files.auto_round_strings import has_auto_round_syntax
from calibfeed.recipe_files.storage import is_recipe_file


@client_command
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option(
    "--tokenizer", metavar="NAME", help="A Hub id or a local folder. Tables as sources need none."
)
@click.option("--name", metavar="NAME", help="Give the table this name, such as support/v3.")
@click.option("--move", is_flag=True, help="Take the name from the table that has it.")
@click.option(
    "--tag",
    "--tags",
    "tags",
    multiple=True,
    metavar="KEY=VALUE",
    callback=parse_tags,
    help="Give the table a tag. Repeat it for more.",
)
@recipe_options
def prepare(
    client: Client,
    sources: tuple[str, ...],
    name: str | None,
    move: bool,
    tags: dict[str, str],
    as_json: bool,
    **flags: Any,
) -> None:
    """Build a table, unless it is cached, and print its id.

    SOURCE is a file, folder, glob, preset, Hub id, URL or table://NAME; several are mixed evenly.
    It may also be a recipe file (YAML or JSON), whose options the flags override, or an auto-round
    string.

    \b
    Examples:
      calibfeed prepare chats.jsonl --tokenizer Qwen/Qwen3-8B --num-samples 256 --seq-len 4096
      calibfeed prepare recipe.yaml --json
      calibfeed prepare a.jsonl:num=64,mbpp:concat=true --tokenizer Qwen/Qwen3-8B
    """
    given = {flag: value for flag, value in flags.items() if value is not None}
    if given.get("num_samples") == ALL_ROWS:
        given["num_samples"] = None
    for_sources = {flag: given.pop(flag) for flag in SOURCE_FLAGS if flag in given}
    recipe = _recipe(sources, given)
    if for_sources:
        changed = [replace(source, **for_sources) for source in recipe.sources]
        recipe = replace(_unrecorded(recipe), source=changed)
    dataset = client.prepare(recipe, name=name, tags=tags, move=move)
    if as_json:
        emit_json({**summary(dataset), "cache_hit": dataset.cache_hit, "report": dataset.report})
        return
    how = "from the cache" if dataset.cache_hit else "built"
    # Findings were logged after the build. The id is alone on standard output, for ID=$(...).
    counts = Report(dataset.report, findings=())
    echo(f"{counted(dataset.num_rows, 'row')}, {how}. {counts}", err=True)
    echo(dataset.id)


def _recipe(sources: tuple[str, ...], options: dict[str, Any]) -> Recipe:
    if any(map(is_recipe_file, sources)):
        if len(sources) > 1:
            raise click.UsageError("A recipe file names its own sources. Pass it alone.")
        recipe = Recipe.load(sources[0])
        return replace(_unrecorded(recipe), **options) if options else recipe
    if "tokenizer" not in options and ("compat" in options or not all(map(table_in, sources))):
        raise click.UsageError("Pass --tokenizer: a Hub id or a local folder.")
    spelled = [one for one in sources if has_auto_round_syntax(one) and not os.path.lexists(one)]
    if options.get("compat") != "auto-round" and not spelled:
        return Recipe([Source(source) for source in sources], **options)
    if options.pop("compat", None) is None:
        echo(f"{spelled[0]!r} is an auto-round string, so that tool's rules apply.", err=True)
    theirs = {"num_samples": "nsamples", "seq_len": "seqlen"}
    renamed = {theirs.get(name, name): value for name, value in options.items()}
    return Recipe.from_auto_round(",".join(sources), **renamed)


def _unrecorded(recipe: Recipe) -> Recipe:
    """The recipe without its record, since whoever overrides an option wants another table."""
    return recipe.plain() if isinstance(recipe, RecordedRecipe) else recipe
