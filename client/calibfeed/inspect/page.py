"""A table and its rows as one HTML page."""

from collections.abc import Iterable, Mapping
from typing import Any
from xml.etree.ElementTree import Element

from calibfeed.contract.plurals import counted
from calibfeed.inspect import overview
from calibfeed.inspect.decoded_rows import Piece, Row
from calibfeed.inspect.markup import add, add_section, colour, new_page, page_text
from calibfeed.inspect.report import likeness
from calibfeed.loading.feed import Feed
from calibfeed.recipe_files.record import resolved_document
from calibfeed.recipe_files.storage import to_yaml


def render_page(table: Feed, rows: Iterable[Row]) -> str:
    page, main = new_page(f"Calibration table {table.id}")
    _title(add(main, "header"), table)
    _figures(add(main, "dl", "figures"), table)
    for line in likeness(table.manifest["report"]):
        add(add(main, "section"), "p", "finding sound", line)
    _findings(add_section(main, "Findings"), table.manifest["report"])
    columns = add(main, "div", "columns")
    add_histogram(
        add_section(columns, "Row lengths, in tokens"), table.manifest["report"]["histogram"]
    )
    _sources(add_section(columns, "Sources"), table)
    if shown := list(rows):
        _rows(add_section(main, f"Rows: {len(shown):,} of {table.num_rows:,}"), shown)
    recipe = add(main, "details")
    add(recipe, "summary", text="The resolved recipe")
    add(recipe, "pre", "card", to_yaml(resolved_document(table.manifest)))
    return page_text(page)


def _title(header: Element, table: Feed) -> None:
    recipe = table.manifest["recipe"]
    add(add(header, "h1", text="Calibration table "), "code", text=table.id)
    order = f"seed {recipe['seed']}" if recipe["shuffle"] else "in order"
    facts = [recipe["tokenizer"]["path"], f"seq_len {recipe['seq_len']:,}", f"fit {recipe['fit']}"]
    add(header, "p", "faint", " · ".join([*facts, order]))
    if notes := " ".join(overview.origin_notes(table.manifest)):
        add(header, "p", "faint", notes)


def _figures(figures: Element, table: Feed) -> None:
    report = table.manifest["report"]
    for label, count in (
        ("Rows", table.num_rows),
        ("Tokens", report["tokens"]),
        ("Tokens cut", report["tokens_cut"]),
        ("Records read", report["rows_read"]),
        ("Records dropped", sum(report["dropped"].values())),
    ):
        figure = add(figures, "div", "card")
        add(figure, "dt", "faint", label)
        add(figure, "dd", text=f"{count:,}")


def _findings(section: Element, report: Mapping[str, Any]) -> None:
    if not report["findings"]:
        add(section, "p", "finding sound", "None.")
    for finding in report["findings"]:
        box = add(section, "p", "finding")
        add(box, "strong", text=finding["message"])
        add(box, "span", text=f" {finding['remedy']}")


def add_histogram(section: Element, histogram: list[dict[str, int]]) -> None:
    bins = overview.length_bins(histogram)
    most = max((rows for _, rows in bins), default=0)
    chart = add(section, "div", "card chart")
    for label, rows in bins:
        add(chart, "span", "faint", label.replace(" - ", "\u2013"))
        add(add(chart, "div"), "div", "bar" if rows else "", style=f"width:{rows / most:.1%}")
        add(chart, "span", text=f"{rows:,}")


def _sources(section: Element, table: Feed) -> None:
    card, report = add(section, "div", "card"), table.manifest["report"]
    if len(report["sources"]) > 1:
        chart = add(card, "div", "chart mix")
        for measure in ("rows", "tokens"):
            add(chart, "span", "faint", measure)
            stack = add(chart, "div", "stack")
            for number, source in enumerate(report["sources"]):
                share = source[measure] / max(report[measure], 1)
                label = f"{share:.0%}" if share >= 0.08 else ""
                add(stack, "div", colour(number), label, style=f"width:{share:.2%}")
    asked = overview.asked_shares(table.manifest)
    for number, source in enumerate(report["sources"]):
        entry = add(card, "div", "source")
        add(entry, "span", f"number {colour(number)}", str(number))
        add(entry, "bdi", "name", source["name"])
        size = f"{counted(source['rows'], 'row')}, {counted(source['tokens'], 'token')}"
        add(entry, "p", text=f"{size} ({asked[number]})" if len(asked) > 1 else size)
        for note in overview.source_notes(source):
            add(entry, "p", "faint", note)


def _rows(section: Element, rows: list[Row]) -> None:
    legend = add(section, "p", "legend")
    add(legend, "span", "special", "special token")
    if rows[0].loss_mask:
        add(legend, "mark", text="selected by the loss mask")
    for row in rows:
        article = add(section, "article", "card", id=f"row-{row.index}")
        header = add(article, "header")
        add(header, "h3", text=f"Row {row.index}")
        add(header, "span", "faint", overview.row_facts(row))
        origin = add(header, "span", "origin")
        add(origin, "span", f"number {colour(row.source)}", str(row.source))
        add(origin, "bdi", text=overview.row_origin(row, full=True))
        text = add(article, "div", "text", tabindex="0")
        for piece in overview.row_pieces(row):
            _piece(text, piece)


def _piece(parent: Element, piece: Piece) -> None:
    kind = "special" if piece.special else ""
    add(parent, "mark" if piece.selected else "span", kind, piece.text)
