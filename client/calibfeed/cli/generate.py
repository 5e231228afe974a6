"""`calibfeed generate`"""

import copy
import os
from typing import Any

import click

from calibfeed.cli.output import echo, emit_json, summary
from calibfeed.cli.recipe_options import flag_for
from calibfeed.cli.shared_options import Command, client_command
from calibfeed.client import Client
from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.options import option_fields
from calibfeed.generation import answer_table
from calibfeed.generation.generating import generate_on
from calibfeed.generation.options import ROW_OPTIONS, Asking, Sampling
from calibfeed.recipe import Recipe
from calibfeed.recipe_files.storage import is_recipe_file


def _options(command: Command) -> Command:
    """Adds a flag for each option. Those for the rows have no default of their own."""
    for_rows = [copy.copy(field) for field in option_fields(Recipe) if field.name in ROW_OPTIONS]
    for field in for_rows:
        field.default = None
    for field in reversed([*option_fields(Sampling), *option_fields(Asking), *for_rows]):
        command = (_STOP if field.name == "stop" else flag_for(field))(command)
    return command


_STOP = click.option(
    "--stop", multiple=True, metavar="TEXT", help="An answer ends at this text. Repeat the flag."
)


@client_command
@click.argument("prompts")
@click.option("--url", required=True, metavar="URL", help="Such as http://127.0.0.1:8000/v1.")
@click.option("--model", required=True, metavar="NAME", help="The model, as that server names it.")
@click.option("--name", required=True, metavar="NAME", help="The table for the answers.")
@click.option("--api-key", metavar="KEY", help="That server's key. [env var: OPENAI_API_KEY]")
@click.option("--tokenizer", metavar="NAME", help="A Hub id or a local folder.")
@_options
def generate(
    client: Client,
    prompts: str,
    url: str,
    model: str,
    name: str,
    api_key: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Make a table of a model's own answers, and print its id.

    PROMPTS is a table's name or id, or a recipe file. The model runs on any OpenAI-compatible
    server. The tokenizer, the template and --seq-len default to those of the prompts. Run it again
    to ask only for what is missing.

    \b
    Example:
      calibfeed generate prompts.yaml --url http://127.0.0.1:8000/v1 --model qwen3 --name answers
    """
    options = {flag: value for flag, value in flags.items() if value not in (None, ())}
    source = Recipe.load(prompts) if is_recipe_file(prompts) else prompts
    if isinstance(source, str) and os.path.isfile(source):
        raise InvalidRequest(
            f"{source} is data, and generate takes a table or a recipe file. First run "
            "`calibfeed prepare FILE --tokenizer ... --name prompts`, and then pass that name."
        )
    table = generate_on(client.connection, source, url, model, name, api_key, options)
    if as_json:
        emit_json({**summary(table), "report": table.report})
        return
    if not answer_table.has_faults(counts := table.report["answers"]):  # Else it was a warning.
        echo(answer_table.summary(counts), err=True)
    echo(table.id)
