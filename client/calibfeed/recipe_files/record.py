"""A recipe together with what it once gave, so that it gives the same or says why not."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from calibfeed.contract.errors import InvalidRequest, NotFound
from calibfeed.contract.options import changed_options, option_names, whole
from calibfeed.contract.recipe import File, Files, Recipe, described_sources
from calibfeed.prepare.paths import could_be_name, data_files, local_path
from calibfeed.prepare.progress import warn

FORMAT_VERSION = 1

_MOST_CHANGES = 12


class _Table(Protocol):
    manifest: dict[str, Any]


T = TypeVar("T", bound=_Table)
# Takes a recipe and the pipeline version to prefer. Gives the table, and the recipe's id in that
# version if it is an earlier one than the server's.
Prepare = Callable[[Recipe, int], tuple[T, str]]


class Record:
    """The `recorded` section of a recipe file: the table that the recipe once gave.

    `sources` and `tokenizer` hold the caller's files, and None for what the server found.
    """

    def __init__(self, document: Any) -> None:
        try:
            self.document = dict(document)
            self.id, self.identity = str(document["id"]), dict(document["identity"])
            self.digest = document.get("digest")  # The first release did not record it.
            self.pipeline = whole(1)("pipeline", self.identity["pipeline"])
            self.sources = tuple(map(_files, document["sources"]))
            self.tokenizer = _files(document["tokenizer"])
            self.excluded = list(document.get("excluded", ()))  # The recipe files of `exclude`.
        except (KeyError, TypeError, ValueError, AttributeError):
            raise InvalidRequest(
                "The 'recorded' section is not as `calibfeed show --recipe` wrote it. Remove it, "
                "or print the recipe again."
            ) from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Record) and other.document == self.document


def resolved_document(manifest: dict[str, Any]) -> dict[str, Any]:
    """The recipe file of a table."""
    recipe = manifest["recipe"]
    tokenizer = recipe["tokenizer"]
    commit = f"@{tokenizer['revision']}" if tokenizer.get("revision") else ""
    options = {name: recipe[name] for name in option_names(Recipe) if name in recipe}
    sources = [{k: v for k, v in one.items() if k != "files"} for one in described_sources(recipe)]
    like = {"like": sources.pop()} if options.pop("like", None) else {}
    # A live or sealed table is its own source. Reading it gives its rows again, but not its id.
    is_own_source = sources[0]["path"] == f"table://{manifest['id']}"
    return {
        "format_version": FORMAT_VERSION,
        "sources": sources,
        "tokenizer": tokenizer["path"] + commit,
        **stated_options(Recipe("any", tokenizer="any", **options)),
        **like,
        **({} if is_own_source else {"recorded": _recorded(manifest)}),
    }


def stated_options(recipe: Recipe) -> dict[str, Any]:
    """The options that a reader wants to see even at their defaults, and those that differ."""
    always = {name: getattr(recipe, name) for name in ("num_samples", "seq_len", "fit", "seed")}
    changed = changed_options(recipe)
    return always | {k: list(v) if isinstance(v, tuple) else v for k, v in changed.items()}


def reproduce(recipe: Recipe, record: Record, prepare: Prepare[T]) -> T:
    """The table that the record names, or its successor after an upgrade. Raises for any other."""
    recipe = _with_recorded_sources(recipe, record)
    table, earlier_id = _prepare_with_tokenizer(recipe, record, prepare)
    now = Record(_recorded(table.manifest))
    gave = f"This recipe gave the data set {record.id}, and now gives {now.id}"
    if record.id not in (now.id, earlier_id):
        changes = list(_changes(record, now)) or ["the recorded id was edited"]
        why = "; ".join(changes[:_MOST_CHANGES] + ["and more"] * (len(changes) > _MOST_CHANGES))
    elif record.digest not in (None, now.digest):
        why = f"the rows differ (digest {record.digest!s:.12}, now {now.digest!s:.12})"
    else:
        if record.digest is None and record.id != now.id:
            warn(f"{gave}, as calibfeed was upgraded. The rows may differ. Save the recipe again.")
        return table
    raise InvalidRequest(
        f"{gave}: {why}. To accept that, remove the 'recorded' section from the recipe file."
    )


def _prepare_with_tokenizer(recipe: Recipe, record: Record, prepare: Prepare[T]) -> tuple[T, str]:
    files = record.tokenizer
    if files is None or files.label != recipe.tokenizer or _present(files.label):
        return prepare(recipe, record.pipeline)
    try:
        # A loaded tokenizer may have been changed in memory, so the files that were saved from it
        # come before its Hub id.
        return prepare(replace(recipe, tokenizer=files), record.pipeline)
    except NotFound:
        if not could_be_name(files.label):
            raise
    return prepare(recipe, record.pipeline)


def _with_recorded_sources(recipe: Recipe, record: Record) -> Recipe:
    """Names by digest the files that are gone and rows from memory: the server may have them."""
    known = {files.label: files for files in record.sources if files is not None}
    sources = []
    for position, source in enumerate(recipe.all_sources):
        if isinstance(source.path, str) and source.path in known and not _present(source.path):
            # Several sources may be called "rows".
            same = dict(enumerate(record.sources)).get(position)
            files = same if same is not None and same.label == source.path else known[source.path]
            source = replace(source, path=files)
        sources.append(source)
    return recipe.with_all_sources(sources)


def _present(label: str) -> bool:
    # The labels of files and folders are absolute.
    path = None if could_be_name(label) else local_path(label)
    try:
        return path is not None and (path.is_dir() or bool(data_files(path)))
    except (NotFound, OSError):
        return False


def _recorded(manifest: dict[str, Any]) -> dict[str, Any]:
    def listing(location: dict[str, Any]) -> dict[str, Any] | None:
        return {key: location[key] for key in ("path", "files")} if "files" in location else None

    excluded = list(map(resolved_document, manifest.get("excluded", ())))
    return {
        "id": manifest["id"],
        "digest": manifest["files"]["table.arrow"]["digest"],
        "sources": list(map(listing, described_sources(manifest["recipe"]))),
        "tokenizer": listing(manifest["recipe"]["tokenizer"]),
        "identity": manifest["identity"],
        **({"excluded": excluded} if excluded else {}),
    }


def _files(listing: Any) -> Files | None:
    if listing is None or "files" not in listing:
        return None
    files = (File(one["name"], one["digest"], int(one["size"])) for one in listing["files"])
    return Files(str(listing["path"]), tuple(files))


def _changes(then: Record, now: Record) -> Iterator[str]:
    explained = []
    for position, (old, new) in enumerate(zip(then.sources, now.sources, strict=False)):
        if old is not None and new is not None and (changes := list(_file_changes(old, new))):
            of_like = position == len(now.identity["sources"])
            explained.append("like.data" if of_like else f"sources[{position}].data")
            yield from changes
    for where, before, after in differences("", then.identity, now.identity):
        if where == "tokenizer":
            yield "the tokenizer or its chat template has changed"
        elif where == "pipeline":
            yield f"this calibfeed builds rows in another way (pipeline {before}, now {after})"
        elif not where.startswith(tuple(explained)):
            yield f"{where.removeprefix('options.')} was {_shown(before)} and is {_shown(after)}"


def _file_changes(then: Files, now: Files) -> Iterator[str]:
    old, new = ({file.name: file.digest for file in files.files} for files in (then, now))
    if list(old.values()) == list(new.values()):
        return
    for name in old | new:
        where = now.label if now.label.endswith(f"/{name}") else f"{name} in {now.label}"
        if old.get(name) != new.get(name):
            how = "is new" if name not in old else "is gone" if name not in new else "has changed"
            yield f"{where} {how}"


def differences(where: str, old: Any, new: Any) -> Iterator[tuple[str, Any, Any]]:
    """Each place at which two JSON values differ, with what they hold there."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(f"{where}.{key}".lstrip("."), old.get(key), new.get(key))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for position, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(f"{where}[{position}]", *pair)
    elif old != new:
        yield where, old, new


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return f"a list of {len(value)}"
    return "the default" if value is None else f"{value!r:.70}"
