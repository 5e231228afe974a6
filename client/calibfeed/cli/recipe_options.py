"""A flag for each option of `Recipe` and `Source`. Their checks and defaults stay with them."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import click

from calibfeed.checks import option_names
from calibfeed.cli.shared_options import Command, parsed_by
from calibfeed.recipe import FITS, FORMATS, Recipe, Source

ALL_ROWS = "all"

_HELP = {
    "num_samples": f"Rows in the table, over all ranks, or '{ALL_ROWS}'.",
    "seq_len": "The longest row, in tokens.",
    "fit": f"How records become rows: {', '.join(FITS)}.",
    "shuffle": "A seeded sample, or the first records in order.",
    "seed": "The seed of the sample.",
    "skip": "Leave out so many rows first.",
    "min_len": "Drop rows of fewer tokens.",
    "max_token_share": "Drop rows that one token fills beyond this share.",
    "dedupe": "Drop rows that equal an earlier one.",
    "loss_mask": "'assistant' adds a mask of the assistant's tokens.",
    "chat_template": "Another chat template, or @FILE to read it from a file.",
    "template_kwargs": "Variables for the chat template, as a JSON object.",
    "allow_fewer": "Accept fewer rows than asked for.",
    "on_bad_row": "'error', or 'skip' to leave bad records out and count them.",
    "trust_remote_code": "Run the tokenizer's own code.",
    "compat": "'auto-round' reads SOURCE as that tool's string and follows its rules.",
    "processor_kwargs": "Options for an image or audio processor, as a JSON object.",
    "split": "A split string, such as train[:512].",
    "config": "A Hub data set's configuration.",
    "revision": "A Hub branch, tag or commit.",
    "text": "The text column, or a pattern of {column} fields; \\n is a line break.",
    "messages": "The chat column.",
    "as_chat": "Wrap plain text as a user turn.",
    "system_prompt": "A system turn for chats that have none.",
    "format": f"One of {', '.join(FORMATS)}.",
    "encoding": "The text encoding.",
    "delimiter": "The character between cells; \\t is a tab.",
    "column_names": "The columns of a table without a header, joined by commas.",
    "unit": "What a record of plain text is: line, paragraph or file.",
    "field": "The dotted path to the records inside a JSON document.",
}


def _rows(text: str) -> int | str:
    if text != ALL_ROWS and not text.isdecimal():
        raise ValueError(f"{text!r} is neither a number nor '{ALL_ROWS}'.")
    return text if text == ALL_ROWS else int(text)


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError(f"""{text!r} is not JSON, such as '{{"name": false}}'.""") from None


def _template(text: str) -> str:
    try:
        return Path(text[1:]).read_text(encoding="utf-8-sig") if text.startswith("@") else text
    except OSError as error:
        raise ValueError(f"{text[1:]} cannot be read: {error.strerror}.") from None


def _unescaped(text: str) -> str:
    return text.replace("\\t", "\t").replace("\\n", "\n")


_PARSERS: dict[str, tuple[Any, str]] = {
    "num_samples": (parsed_by(_rows), "N"),
    "chat_template": (parsed_by(_template), "TEXT"),
    "text": (_unescaped, "TEXT"),
    "delimiter": (_unescaped, "CHARACTER"),
    "column_names": (lambda text: [name.strip() for name in text.split(",")], "NAMES"),
    "int": (int, "N"),
    "float": (float, "NUMBER"),
    "dict[str, Any]": (parsed_by(_json), "JSON"),
    "str": (str, "TEXT"),
}

# A source's share of a mix cannot be said once for all sources. A recipe file can say it.
SOURCE_FLAGS = [
    name for name in option_names(Source) if name not in ("num_samples", "weight", "concat")
]


def recipe_options(command: Command) -> Command:
    """Passes each option under its own name, and None for one that was left out."""
    fields = [field for field in dataclasses.fields(Recipe) if field.name in option_names(Recipe)]
    fields += [field for field in dataclasses.fields(Source) if field.name in SOURCE_FLAGS]
    for field in reversed(fields):
        command = _option(field)(command)
    return command


def _option(field: "dataclasses.Field[Any]") -> Any:
    flag = field.name.replace("_", "-")
    kind = str(field.type).removesuffix(" | None")
    text = _HELP.get(field.name, "") + (f" [default: {field.default}]" if field.default else "")
    if kind == "bool":
        return click.option(f"--{flag}/--no-{flag}", default=None, help=text)
    parser, metavar = _PARSERS.get(field.name) or _PARSERS[kind]
    return click.option(f"--{flag}", type=parser, metavar=metavar, help=text)
