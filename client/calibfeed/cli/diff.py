"""`calibfeed diff`"""

import functools

import click

from calibfeed.cli.output import echo, emit_json, print_table
from calibfeed.cli.shared_options import client_command
from calibfeed.client import Client
from calibfeed.inspect.diff_page import render_diff
from calibfeed.inspect.output_files import written_aside
from calibfeed.inspect.overview import length_bins

_PAGE = "diff.html"


class _DiffCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Takes the word after --html for a table, and not for a file, if one is lacking."""
        given, _, _ = self.make_parser(ctx).parse_args(list(args))
        if not isinstance(given.get("b"), str):
            args = [f"--html={_PAGE}" if word == "--html" else word for word in args]
        return super().parse_args(ctx, args)


@functools.partial(client_command, cls=_DiffCommand)
@click.argument("a")
@click.argument("b")
@click.option(
    "--html",
    metavar="[FILE]",
    is_flag=False,
    flag_value=_PAGE,
    help=f"Write it as one self-contained page. Default: {_PAGE}.",
)
@click.option("--overwrite", is_flag=True, help="Replace the page if it exists.")
def diff(client: Client, a: str, b: str, html: str | None, overwrite: bool, as_json: bool) -> None:
    """Compare two tables, without a model. A and B may be names or unique prefixes.

    With a calibration set as A and a held-out set as B, "unseen" is the share of B's tokens that
    calibration never meets. Lower is better.

    \b
    Examples:
      calibfeed diff 3fa9 c41d
      calibfeed diff 3fa9 c41d --html diff.html
    """
    found = client.diff(a, b)
    if html is not None:
        with written_aside(html, overwrite=overwrite) as draft:
            draft.write_text(render_diff(found), encoding="utf-8")
        echo(f"Wrote {html}.", err=as_json)
    if as_json:
        emit_json(found)
    elif html is None:
        echo(f"{found}\n")
        one, other = (length_bins(found["histograms"][side]) for side in "ab")
        rows = [(label, in_a, in_b) for (label, in_a), (_, in_b) in zip(one, other, strict=True)]
        print_table(("TOKENS", "ROWS OF A", "ROWS OF B"), rows)
