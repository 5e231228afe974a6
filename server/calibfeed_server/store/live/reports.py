"""The report of a live table, from those of its puts."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from calibfeed.contract.plurals import counted
from calibfeed_server.store.live.parts import Put

Report = dict[str, Any]

# What a live table's one source, and its one file, are called.
SOURCE_NAME = "puts"

_SUMMED = ("rows", "rows_read", "rows_kept", "tokens", "tokens_cut")
_MOST_NAMES = 200
_UNEXAMINED = "No row was examined for findings. After the seal, prepare table://NAME to get them."
# These findings judge shares, which one small put says little about.
_OF_SHARES = {
    *("duplicates", "boilerplate", "plain_text", "unknown_tokens", "much_cut"),
    *("short_rows", "no_answers", "no_match"),
}


def joined_report(puts: list[Put]) -> Report:
    reports = [put.report for put in puts]
    totals = {
        **{name: sum(report[name] for report in reports) for name in _SUMMED},
        "dropped": _added(report["dropped"] for report in reports),
        "longest_segment": max((report["longest_segment"] for report in reports), default=0),
        "histogram": list(_histogram(reports)),
    }
    sources = [report["sources"][0] for report in reports]
    forms = _distinct((source["form"] or "").split("+") for source in sources)
    notes = _distinct(source["notes"] for source in sources)
    examined = [put.report for put in puts if not put.bare_type]
    if totals["rows"] and not any(report["rows"] for report in examined):
        notes.append(_UNEXAMINED)
    source = {
        "name": SOURCE_NAME,
        "files": [SOURCE_NAME],
        "sampling": f"all records of {counted(len(reports), 'put')}, in order",
        "notes": notes,
        "form": "+".join(forms) or None,
        "columns_left_out": _distinct(source["columns_left_out"] for source in sources),
        "left_out_by_template": _added(source["left_out_by_template"] for source in sources),
        "first_bad_row": next(filter(None, (source["first_bad_row"] for source in sources)), None),
    }
    return {**totals, "findings": list(_findings(examined)), "sources": [source | totals]}


def _added(counts: Iterable[dict[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for each in counts:
        total.update(each)
    return dict(total.most_common())


def _distinct(lists: Iterable[list[str]]) -> list[str]:
    return list(dict.fromkeys(name for names in lists for name in names if name))[:_MOST_NAMES]


def _histogram(reports: list[Report]) -> Iterator[dict[str, int]]:
    """Adds up bins, which have the same edges in every put, and fills the gaps between them."""
    rows: Counter[tuple[int, int]] = Counter()
    for each in (each for report in reports for each in report["histogram"]):
        rows[each["min"], each["max"]] += each["rows"]
    start = min(rows, default=(0, 0))[0]
    for (low, high), count in sorted(rows.items()):
        while start < low:
            yield {"min": start, "max": (start := min(2 * start, low)) - 1, "rows": 0}
        yield {"min": low, "max": high, "rows": count}
        start = high + 1


def _findings(reports: list[Report]) -> Iterator[dict[str, str]]:
    """Each kind of finding once, in the words of the largest put that has it."""
    having: dict[str, list[tuple[int, dict[str, str]]]] = {}
    for report in reports:
        for finding in report["findings"]:
            having.setdefault(finding["kind"], []).append((report["rows_read"], finding))
    records = sum(report["rows_read"] for report in reports)
    for kind, found in having.items():
        if kind not in _OF_SHARES or 2 * sum(read for read, _ in found) > records:
            _, finding = max(found, key=lambda each: each[0])
            scope = f" That is one of {len(found):,} such puts, of {len(reports):,}."
            yield {**finding, "message": finding["message"] + scope * (len(reports) > 1)}
