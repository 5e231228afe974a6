"""A table and its rows on a terminal."""

import itertools
import os
import sys
from collections.abc import Iterable, Iterator

import click

from calibfeed.cli.output import echo, encodable, print_table, size_text, tags_text
from calibfeed.contract.plurals import counted
from calibfeed.dataset import Dataset
from calibfeed.inspect import overview
from calibfeed.inspect.decoded_rows import Piece, Row
from calibfeed.inspect.report import counts, likeness

_BAR_WIDTH = 40
_HEAD, _TAIL = 500, 200

# Around a special token, around what the mask selects, before each line of a row, and a bar.
_FINE, _PLAIN = "⟦⟧⟪⟫│█", ("[[", "]]", "{{", "}}", "|", "#")


def _marks() -> tuple[str, ...]:
    return tuple(_FINE) if encodable(_FINE) == _FINE else _PLAIN


def _styled(text: str, **style: str | bool) -> str:
    """The text in a style. It is made harmless first, so the only escape codes are ours."""
    plain = os.environ.get("NO_COLOR") or not sys.stdout.isatty()
    return encodable(text) if plain else click.style(encodable(text), **style)  # type: ignore[arg-type]


def _heading(text: str, rest: str = "") -> None:
    click.echo(f"\n{_styled(text, bold=True)}{encodable(_one_line(rest))}")


def _one_line(text: str) -> str:
    return text.replace("\n", "\\n")


def print_overview(dataset: Dataset) -> None:
    recipe, report = dataset.manifest["recipe"], dataset.report
    size = size_text(dataset.size_bytes) + (", pinned" if dataset.pinned else "")
    rows = counted(dataset.num_rows, "row")
    echo(f"{dataset.id}: {rows} of up to {counted(recipe['seq_len'], 'token')}, {size}")
    if dataset.names:
        echo(f"Names: {', '.join(dataset.names)}")
    if dataset.tags:
        echo(f"Tags: {tags_text(dataset.tags)}")
    for line in overview.origin_notes(dataset.manifest):
        echo(line)
    tokenizer = filter(None, map(recipe["tokenizer"].get, ("path", "revision")))
    echo(_one_line(f"Tokenizer: {'@'.join(tokenizer)}"))
    echo(_one_line(f"Recipe: {overview.recipe_options(recipe)}"))
    echo(counts(report))
    for line in likeness(report):
        echo(_one_line(line))
    _heading("Findings", "" if report["findings"] else ": none")
    for finding in report["findings"]:
        click.echo(_styled(_one_line(f"! {finding['message']}"), fg="yellow"))
        echo(_one_line(f"  {finding['remedy']}"))
    _print_lengths(dataset)
    _print_sources(dataset)


def _print_lengths(dataset: Dataset) -> None:
    _heading("Lengths")
    bins, block = overview.length_bins(dataset.report["histogram"]), _marks()[5]
    most = max((rows for _, rows in bins), default=0)
    bars = [(label, rows, block * -(-_BAR_WIDTH * rows // most)) for label, rows in bins]
    print_table(("TOKENS", "ROWS", ""), bars)


def _print_sources(dataset: Dataset) -> None:
    _heading("Sources")
    report, asked = dataset.report, overview.asked_shares(dataset.manifest)
    rows = [
        (
            number,
            source["rows"],
            f"{source['rows'] / max(dataset.num_rows, 1):6.1%}",
            source["tokens"],
            f"{source['tokens'] / max(report['tokens'], 1):6.1%}",
            asked[number],
            source["name"],
        )
        for number, source in enumerate(report["sources"])
    ]
    print_table(("#", "ROWS", " SHARE", "TOKENS", " SHARE", "ASKED FOR", "NAME"), rows)
    described = dataset.manifest["recipe"]["sources"]
    for number, source in enumerate(report["sources"]):
        options = overview.source_options(described[number])
        for line, note in enumerate([*overview.source_notes(source), *options]):
            lead = f"{number}: "
            echo((" " * len(lead) if line else lead) + _one_line(note))


def print_rows(rows: Iterable[Row], *, full: bool) -> None:
    marks = _marks()
    for number, row in enumerate(rows):
        if not number:
            mask = f", {marks[2]}selected by the loss mask{marks[3]}" if row.loss_mask else ""
            _heading("Rows", f": {marks[0]}special token{marks[1]}{mask}")
        origin = overview.row_origin(row, full=full)
        _heading(f"Row {row.index}", f": {overview.row_facts(row)}; source {row.source}, {origin}")
        pieces = overview.row_pieces(row)
        head, left_out, tail = (pieces, 0, []) if full else overview.abridged(pieces, _HEAD, _TAIL)
        _print_pieces(head)
        if left_out:
            click.echo(_styled(f"  ... {left_out:,} characters; --full shows them", dim=True))
            _print_pieces(tail)


def _print_pieces(pieces: list[Piece]) -> None:
    """Prints a row's text with a margin on every line, so that none can pass for a heading."""
    margin = _styled(_marks()[4], dim=True) + " "
    click.echo(margin + "".join(_marked(pieces)).replace("\n", "\n" + margin))


def _marked(pieces: list[Piece]) -> Iterator[str]:
    marks = _marks()
    # Marks that occur in the data are spelled out, so it cannot imitate a special token or a mask.
    spelled = {ord(mark): ascii(mark)[1:-1] for mark in _FINE[:4]}
    for selected, run in itertools.groupby(pieces, lambda piece: piece.selected):
        yield _styled(marks[2], fg="green", bold=True) if selected else ""
        for piece in run:
            text = piece.text.translate(spelled)
            if piece.special:
                yield _styled(marks[0] + _one_line(text) + marks[1], fg="magenta")
            elif selected:
                yield "\n".join(_styled(line, fg="green") for line in text.split("\n"))
            else:
                yield encodable(text)
        yield _styled(marks[3], fg="green", bold=True) if selected else ""
