"""The command line: runs groups of rows, prints them, and keeps them for the chart."""

import compileall
import importlib
import logging
import os
import pkgutil
import tempfile
from pathlib import Path

import click

from benchmarks import corpora, results
from benchmarks.run import ROOT, Run

GROUPS = [module.name for module in pkgutil.iter_modules([str(ROOT / "benchmarks" / "groups")])]

Folder = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("groups", nargs=-1, type=click.Choice(GROUPS))
@click.option("--corpus", type=Folder, help="A folder with docs.jsonl and chats.jsonl.")
@click.option("--repeats", type=click.IntRange(min=1), default=5, show_default=True)
@click.option("--quick", is_flag=True, help="Small sizes, once: check the rows, judge no target.")
def main(groups: tuple[str, ...], corpus: Path | None, repeats: int, quick: bool) -> None:
    """Measure the GROUPS, or all. A wrong row is an error; a missed target is only printed."""
    if corpus and not all((corpus / name).is_file() for name in (corpora.DOCS, corpora.CHATS)):
        raise click.BadParameter(f"{corpus} needs {corpora.DOCS} and {corpora.CHATS}.")
    _level_the_field()
    logging.getLogger("calibfeed").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="calibfeed-bench-") as name:
        folder = Path(name)
        os.environ["CALIBFEED_CACHE_DIR"] = str(folder / "own-cache")
        corpus = corpus or corpora.write(folder, rows=200 if quick else 10_000)
        run = Run(folder, corpus, 1 if quick else repeats, quick)
        for group in groups or GROUPS:
            rows = list(importlib.import_module(f"benchmarks.groups.{group}").measure(run))
            click.echo(results.table(group, rows, judged=not quick))
            if not quick:
                results.save(group, rows)
    if not (quick or groups):
        click.echo(f"\nThe chart is {importlib.import_module('benchmarks.chart').draw()}.")


def _level_the_field() -> None:
    """No side waits for the network, compiles its source, or obeys the user's settings."""
    from benchmarks import reference

    reference.download()
    for name in [name for name in os.environ if name.startswith("CALIBFEED_")]:
        if name != "CALIBFEED_TEST_DATA":
            del os.environ[name]
    os.environ.update(
        HF_HUB_OFFLINE="1", HF_UPDATE_DOWNLOAD_COUNTS="0", HF_DATASETS_DISABLE_PROGRESS_BARS="1"
    )
    for package in ("client", "server", "benchmarks"):
        compileall.compile_dir(ROOT / package, quiet=1)


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
