"""Everything that commands print goes through here, so that data cannot steer the terminal."""

import json
import shlex
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

import click
from rich.cells import cell_len

from calibfeed.contract.terminal import printable
from calibfeed.dataset import Dataset


def encodable(text: str, *, err: bool = False) -> str:
    """Spells out what the terminal would obey, and what its encoding lacks."""
    encoding = getattr(sys.stderr if err else sys.stdout, "encoding", None) or "utf-8"
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)


def echo(text: str = "", *, err: bool = False) -> None:
    click.echo(encodable(text, err=err), err=err)


def emit_json(value: Any) -> None:
    echo(json.dumps(value, indent=2))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints one line a row, never wrapped or cut, so that grep and awk can read it."""
    given = list(rows)
    lines = [list(headers), *([_cell(value) for value in row] for row in given)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    numeric = [all(isinstance(row[at], int) for row in given) for at in range(len(headers))]
    for line in lines:
        cells = []
        for cell, width, right in zip(line, widths, numeric, strict=True):
            padding = " " * (width - cell_len(cell))
            cells.append(padding + cell if right else cell + padding)
        echo("  ".join(cells).rstrip())


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def time_text(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


def tags_text(tags: dict[str, str]) -> str:
    """Tags as they are typed on a command line."""
    return shlex.join(f"{key}={value}" for key, value in tags.items())


def summary(dataset: Dataset) -> dict[str, Any]:
    """What every command's JSON says of a table."""
    recipe = dataset.manifest["recipe"]
    return {
        "id": dataset.id,
        "digest": dataset.digest,
        "num_rows": dataset.num_rows,
        "seq_len": recipe["seq_len"],
        "tokens": dataset.report["tokens"],
        "size_bytes": dataset.size_bytes,
        "last_used": dataset.last_used,
        "pinned": dataset.pinned,
        "names": list(dataset.names),
        "tags": dataset.tags,
        "origin": dataset.origin,
        "fit": recipe["fit"],
        "seed": recipe["seed"],
        "sources": [source["path"] for source in recipe["sources"]],
        "tokenizer": recipe["tokenizer"]["path"],
    }


def _cell(value: object) -> str:
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    return printable(str(value)).replace("\n", "\\n").replace("\t", "\\t")
