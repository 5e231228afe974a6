"""What `calibfeed show` says of a table, apart from how a terminal or a page draws it."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from calibfeed.contract.options import option_fields
from calibfeed.contract.plurals import counted
from calibfeed.contract.recipe import Recipe
from calibfeed.inspect.decoded_rows import Piece, Row

_MOST_RECORDS = 6
_ALWAYS_SHOWN = ("num_samples", "seq_len", "fit", "shuffle", "seed")
_LONGEST_VALUE = 400


def drops(part: Mapping[str, Any]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in part["dropped"].items())


def length_bins(histogram: list[dict[str, int]]) -> list[tuple[str, int]]:
    """Each range of lengths, and its rows."""
    return [
        (" - ".join(f"{edge:,}" for edge in sorted({each["min"], each["max"]})), each["rows"])
        for each in histogram
    ]


def asked_shares(manifest: Mapping[str, Any]) -> list[str]:
    """Each source's share of the mix, as the recipe put it."""
    recipe = manifest["recipe"]
    weights = sum(s.get("weight") or 1 for s in recipe["sources"] if not s.get("num_samples"))

    def asked(source: Mapping[str, Any]) -> str:
        if source.get("num_samples"):
            return counted(source["num_samples"], "row")
        if recipe["num_samples"] is None:
            return "all rows"
        return f"weight {source.get('weight') or 1:g} of {weights:g}"

    return list(map(asked, recipe["sources"]))


def recipe_options(recipe: Mapping[str, Any]) -> str:
    """A resolved recipe's options as keywords: the main ones, and all others that are set."""
    defaults = {field.name: field.default for field in option_fields(Recipe)}
    shown = {name: recipe.get(name) for name in _ALWAYS_SHOWN}
    for name, default in defaults.items():
        if recipe.get(name, default) not in (default, []):
            shown[name] = recipe[name]
    if like := shown.get("like"):
        shown["like"] = _without_files(like)
    return _keywords(shown)


def source_options(source: Mapping[str, Any]) -> Iterator[str]:
    """A resolved source's options as keywords, if it has any."""
    if options := {key: value for key, value in _without_files(source).items() if key != "path"}:
        yield f"options: {_keywords(options)}"


def _without_files(source: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in source.items() if key != "files"}


def _keywords(options: Mapping[str, Any]) -> str:
    """Spells options as in Python. A text as long as a chat template is cut."""
    values = {key: repr(value) for key, value in options.items()}
    return ", ".join(
        f"{key}={text:.{_LONGEST_VALUE}}{'...' * (len(text) > _LONGEST_VALUE)}"
        for key, text in values.items()
    )


def origin_notes(manifest: Mapping[str, Any]) -> Iterator[str]:
    """Says how a table came to be, unless this server built it from its recipe."""
    kind = manifest.get("origin", {}).get("kind")
    if kind == "imported":
        yield "It was imported: this server has not checked its rows against its recipe."
    elif kind == "sealed":
        yield "It was sealed from a live table."
    elif kind == "live":
        yield "It is live: writers may add rows until it is sealed."
    if kind:
        yield "It cannot be built again, and stays until `calibfeed rm`."


def source_notes(source: Mapping[str, Any]) -> Iterator[str]:
    dropped = f"; dropped: {drops(source)}" if source["dropped"] else ""
    form = f", as {source['form']}" if source["form"] else ""
    yield f"{counted(source['rows_read'], 'record')} read{form}{dropped}"
    yield f"sample: {source['sampling']}"
    if source["columns_left_out"]:
        yield f"columns left out: {', '.join(source['columns_left_out'])}"
    if source["first_bad_row"]:
        yield f"first bad row: {source['first_bad_row']}"
    yield from source["notes"]


def row_facts(row: Row) -> str:
    facts = [counted(len(row.input_ids), "token")]
    if row.loss_mask is not None:
        facts.append(f"{sum(row.loss_mask):,} in the loss mask")
    facts += [f"{t.name} {t.dtype}{list(t.shape)}" for t in row.tensors]
    return ", ".join(facts)


def row_origin(row: Row, *, full: bool) -> str:
    """Names a row's records, as in "a.jsonl[7, 12], b.jsonl[3]"."""
    shown = row.records if full else row.records[:_MOST_RECORDS]
    files = [
        f"{file}{[record.index for record in records]}"
        for file, records in itertools.groupby(shown, lambda record: record.file)
    ]
    more = len(row.records) - len(shown)
    return ", ".join(files) + (f" and {more:,} more" if more else "")


def row_pieces(row: Row) -> list[Piece]:
    """A row's text in pieces. Where it could not be decoded, its ids stand in."""
    if row.pieces:
        return list(row.pieces)
    marked = zip(row.input_ids, row.loss_mask or itertools.repeat(0), strict=False)
    return [
        Piece("".join(f"{token} " for token, _ in run), False, bool(selected))
        for selected, run in itertools.groupby(marked, lambda pair: pair[1])
    ]


def abridged(pieces: list[Piece], head: int, tail: int) -> tuple[list[Piece], int, list[Piece]]:
    """About the first and last so many characters, and how many lie between."""
    total = sum(len(piece.text) for piece in pieces)
    if total <= 1.25 * (head + tail):
        return pieces, 0, []
    first, last = list(_between(pieces, 0, head)), list(_between(pieces, total - tail, total))
    return first, total - sum(len(piece.text) for piece in first + last), last


def _between(pieces: list[Piece], start: int, stop: int) -> Iterator[Piece]:
    """The pieces in a range of characters. A special token goes, whole, with its first."""
    at = 0
    for piece in pieces:
        if piece.special and start <= at < stop:
            yield piece
        elif not piece.special and (text := piece.text[max(start - at, 0) : max(stop - at, 0)]):
            yield replace(piece, text=text)
        at += len(piece.text)
