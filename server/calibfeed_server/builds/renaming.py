"""A table's manifest in the names of the caller who asks for it.

An id follows from content, so whoever built the table may have had other paths and revisions.
"""

import json
import re
from typing import Any

from calibfeed.contract.options import option_fields
from calibfeed.contract.recipe import Source, described_sources
from calibfeed_server.builds.identity import ResolvedRecipe
from calibfeed_server.sources.kinds.file_sets import FileSet
from calibfeed_server.store.manifest import Manifest

_ROW_OPTIONS = {each.name for each in option_fields(Source) if each.metadata["in_id"] == "rows"}


def json_as_named_by(resolved: ResolvedRecipe, manifest: Manifest) -> str:
    """`as_named_by` as JSON, which is kept for as long as the table stays open."""
    of, text = resolved.kept.get("manifest", (None, ""))
    if of is not manifest:
        text = json.dumps(as_named_by(resolved, manifest))
        resolved.kept["manifest"] = manifest, text
    return str(text)


def as_named_by(resolved: ResolvedRecipe, manifest: Manifest) -> Manifest:
    report = manifest["report"]
    sources = []
    every_name: dict[str, str] = {}
    for built, own in zip(report["sources"], resolved.sources, strict=True):
        names = {built["name"]: own.source.label}
        if isinstance(own.data, FileSet):  # The files of one Hub commit have one name each.
            files = dict.fromkeys(name for part in own.data.selections for name in part.names)
            names = dict(zip(built["files"], files, strict=False)) | names
            built = built | {"files": [*files, *built["files"][len(files) :]]}
        sentences = _renamed({key: built[key] for key in ("notes", "first_bad_row")}, names)
        sources.append(built | sentences | {"name": own.source.label})
        every_name |= names
    findings = _renamed(report["findings"], every_name)
    if "like" in report:
        report = report | {"like": report["like"] | {"name": resolved.all_sources[-1].source.label}}
    own_names = manifest | {
        "recipe": resolved.describe(manifest["identity"]["tokenizer"]),
        "report": report | {"sources": sources, "findings": findings},
    }
    if (notes := resolved.notes_on_files) or "notes" in manifest:
        own_names["notes"] = notes
    return _with_excluded_as_named_in(own_names, own_names)


def _with_excluded_as_named_in(own: Manifest, table: Manifest) -> Manifest:
    """Gives the tables that `table` excludes the names that `own` has for the same data.

    A holdout's recipe holds theirs, and the caller builds them again from it.
    """
    if "excluded" not in table:
        return table
    known = _sources_with_data(own)
    excluded = []
    for other in table["excluded"]:
        sources = []
        for built, data in _sources_with_data(other):
            named = next((source for source, same in known if same == data), built)
            place = {key: value for key, value in named.items() if key not in _ROW_OPTIONS}
            sources.append(place | {key: built[key] for key in built if key in _ROW_OPTIONS})
        like = {"like": sources.pop()} if other["recipe"].get("like") else {}
        recipe = other["recipe"] | {"sources": sources, **like}
        if other["identity"]["tokenizer"] == own["identity"]["tokenizer"]:
            recipe["tokenizer"] = own["recipe"]["tokenizer"]
        excluded.append(_with_excluded_as_named_in(own, other | {"recipe": recipe}))
    return table | {"excluded": excluded}


def _sources_with_data(table: Manifest) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """Each source of a table's recipe, with the part of its identity that its place decides."""
    pairs = zip(*map(described_sources, (table["recipe"], table["identity"])), strict=True)
    return [(one, {k: v for k, v in its.items() if k not in _ROW_OPTIONS}) for one, its in pairs]


def _renamed(value: Any, names: dict[str, str]) -> Any:
    """Replaces names in all sentences of a JSON value, but not one like "rows" that is a word."""
    changed = [old for old, new in names.items() if old != new and not old.isalpha()]
    # A pattern of all the names in a large folder would take seconds to compile.
    text = json.dumps(value)
    changed = [old for old in changed if json.dumps(old)[1:-1] in text]
    if not changed:
        return value
    choices = "|".join(map(re.escape, sorted(changed, key=len, reverse=True)))
    pattern = re.compile(rf"(?<![\w/.-])({choices})(?![\w/-]|\.\w)")

    def within(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: within(item) for key, item in part.items()}
        if isinstance(part, list):
            return list(map(within, part))
        return pattern.sub(lambda found: names[found[0]], part) if isinstance(part, str) else part

    return within(value)
