"""A flag for each option of `Recipe` and `Source`. Their checks and help stay with them."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import click

from calibfeed.cli.shared_options import Command, parsed_by
from calibfeed.contract.options import option_fields, option_names
from calibfeed.contract.recipe import PARTNERS, SHARE_OPTIONS, Recipe, Source

ALL_ROWS = "all"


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


# A parser, a placeholder, and how to type the value: by the option's name, or else by its type.
_PARSERS: dict[str, tuple[Any, str, str]] = {
    "num_samples": (parsed_by(_rows), "N", f" '{ALL_ROWS}' takes every row."),
    "chat_template": (parsed_by(_template), "TEXT", " @FILE reads it from a file."),
    **dict.fromkeys(("text", *PARTNERS, "join"), (_unescaped, "TEXT", " \\n is a line break.")),
    "delimiter": (_unescaped, "CHARACTER", " \\t is a tab."),
    "like": (str, "SOURCE", " For one with options, use a recipe file."),
    "int": (int, "N", ""),
    "float": (float, "NUMBER", ""),
    "dict[str, Any]": (parsed_by(_json), "JSON", ""),
    "str": (str, "TEXT", ""),
}

SOURCE_FLAGS = [name for name in option_names(Source) if name not in (*SHARE_OPTIONS, "concat")]


def recipe_options(command: Command) -> Command:
    """Adds the flags to a command. It gets each by name, and None for one that was left out."""
    of_sources = [field for field in option_fields(Source) if field.name in SOURCE_FLAGS]
    for field in reversed([*option_fields(Recipe), *of_sources]):
        command = flag_for(field)(command)
    return command


def _given(context: click.Context, flag: click.Parameter, values: tuple[str, ...]) -> Any:
    return values or None


def _all_names(context: click.Context, flag: click.Parameter, values: tuple[str, ...]) -> Any:
    return [name.strip() for value in values for name in value.split(",")] or None


def flag_for(field: "dataclasses.Field[Any]") -> Any:
    flag = field.name.replace("_", "-")
    kind = str(field.type).removesuffix(" | None")
    text, default = field.metadata["help"], f" [default: {field.default}]" * bool(field.default)
    if kind == "bool":
        return click.option(f"--{flag}/--no-{flag}", default=None, help=text + default)
    if field.name == "filters":
        text += " Write one as 'meta.score>0.5' or 'lang in [en, de]', and repeat the flag."
        names = ("--filter", "--filters", field.name)
        return click.option(*names, multiple=True, metavar="TEST", callback=_given, help=text)
    if kind == "str | Sequence[str]":
        text += " Repeat the flag for several."
        return click.option(f"--{flag}", multiple=True, metavar="PATH", callback=_given, help=text)
    if kind == "tuple[str, ...]":
        text += " Join the names by commas, or repeat the flag."
        return click.option(
            f"--{flag}", multiple=True, metavar="NAMES", callback=_all_names, help=text
        )
    parser, metavar, spelling = _PARSERS.get(field.name) or _PARSERS[kind]
    return click.option(f"--{flag}", type=parser, metavar=metavar, help=text + spelling + default)
