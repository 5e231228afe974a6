"""A recipe as plain JSON values, and back."""

import os
from typing import Any

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.keywords import refuse_unknown
from calibfeed.contract.options import changed_options, option_names, string, whole
from calibfeed.contract.recipe import Files, Recipe, Source
from calibfeed.contract.table_addresses import table_in
from calibfeed.prepare.paths import Beside, local_path
from calibfeed.recipe_files.record import FORMAT_VERSION, Record, stated_options

KEYS = ("format_version", "source", "sources", "tokenizer", *option_names(Recipe), "recorded")


def from_document(document: Any, folder: str) -> tuple[dict[str, Any], Record | None]:
    """The arguments of `Recipe`, and the record. Relative paths start at `folder`."""
    if not isinstance(document, dict):
        raise InvalidRequest("A recipe must be a mapping with at least sources and tokenizer.")
    version = whole(1)("format_version", document.get("format_version", FORMAT_VERSION))
    if version > FORMAT_VERSION:
        raise InvalidRequest(
            f"The recipe has format version {version}, and this calibfeed reads up to "
            f"{FORMAT_VERSION}. Upgrade calibfeed."
        )
    refuse_unknown(document, KEYS, "A recipe")
    incomplete = InvalidRequest("A recipe needs a tokenizer, and either source or sources.")
    if ("source" in document) == ("sources" in document):
        raise incomplete
    given = document.get("sources", document.get("source"))
    sources = [_source(one, folder) for one in (given if isinstance(given, list) else [given])]
    options = {name: document[name] for name in option_names(Recipe) if name in document}
    if options.get("num_samples") == "all":  # As on the command line.
        options["num_samples"] = None
    if options.get("like") is not None:
        options["like"] = _source(options["like"], folder)
    if "tokenizer" in document:
        options["tokenizer"] = _beside(folder, "tokenizer", document["tokenizer"])
    elif not all(table_in(source.path) for source in sources):
        raise incomplete
    recorded = document.get("recorded")
    record = None if recorded is None else Record(recorded)
    return {"source": sources, **options}, record


def to_document(recipe: Recipe, record: Record | None, folder: str) -> dict[str, Any]:
    """Relative paths are rewritten to start at `folder`."""
    recorded = {"recorded": record.document} if record else {}
    return {
        "format_version": FORMAT_VERSION,
        "sources": [_source_document(source, folder, record) for source in recipe.sources],
        "tokenizer": _location(recipe.tokenizer, folder, record),
        **stated_options(recipe),
        **({"like": _source_document(recipe.like, folder, record)} if recipe.like else {}),
        **recorded,
    }


def _source(given: Any, folder: str) -> Source:
    options = dict(given) if isinstance(given, dict) else {"path": given}
    refuse_unknown(options, ["path", "rows", *option_names(Source)], "A source")
    if "path" in options:
        options["path"] = _beside(folder, "A source's path", options["path"])
    return Source(**options)


def _beside(folder: str, what: str, given: Any) -> Beside:
    location = Beside(string(what, given))
    location.folder = folder
    return location


def _source_document(source: Source, folder: str, record: Record | None) -> dict[str, Any]:
    options = changed_options(source)
    options |= {name: list(value) for name, value in options.items() if isinstance(value, tuple)}
    if isinstance(source.rows, (list, tuple)):
        return {**options, "rows": list(source.rows)}
    return {"path": _location(source.path, folder, record), **options}


def _location(given: Any, folder: str, record: Record | None) -> str:
    if not isinstance(given, (str, os.PathLike)):
        raise InvalidRequest(
            "A recipe file cannot hold a loaded tokenizer or a datasets.Dataset. Name it by its "
            "Hub id or path, or prepare the recipe and save dataset.recipe."
        )
    text, path = str(os.fspath(given)), local_path(given)
    if path is None or os.path.isabs(text) or text.startswith("~") or _is_label(text, record):
        return text
    relative = os.path.relpath(path, folder)
    return relative if relative.startswith("../") else f"./{relative}"


def _is_label(text: str, record: Record | None) -> bool:
    """Whether the record, not the disk, says what this means."""
    known = (*record.sources, record.tokenizer) if record else ()
    return any(isinstance(files, Files) and files.label == text for files in known)
