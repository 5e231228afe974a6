"""The `calibfeed` command. A subcommand's module is imported only when it is needed."""

import importlib
import keyword
from typing import Any, cast

import click

from calibfeed.contract import errors
from calibfeed.contract.options import suggestion
from calibfeed.contract.terminal import printable

# The module of each, in the order of the help.
COMMANDS = {
    **{name: name for name in ("serve", "prepare", "show", "diff", "plan", "export")},
    "import": "importing",
    **{name: name for name in ("seal", "generate")},
    **dict.fromkeys(("name", "tag"), "names"),
    **dict.fromkeys(("ls", "rm", "pin", "gc"), "cache"),
    **{name: name for name in ("presets", "jobs")},
}

# 2 is also click's status for a wrong command line.
EXIT_CODES = {
    errors.InvalidRequest: 2,
    errors.NotFound: 3,
    errors.NotEnoughData: 4,
    errors.LimitExceeded: 5,
    errors.Unauthorized: 6,
    errors.Unavailable: 7,
}
_INTERRUPTED = 130


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            if ctx.resilient_parsing:
                return None
            ctx.fail(f"No such command {cmd_name!r}.{suggestion(cmd_name, COMMANDS)}")
        module = importlib.import_module(f"{__name__}.{COMMANDS[cmd_name]}")
        return cast(click.Command, getattr(module, cmd_name + "_" * keyword.iskeyword(cmd_name)))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except errors.CalibfeedError as error:
            click.echo(f"Error: {printable(str(error))}", err=True)
            ctx.exit(EXIT_CODES.get(type(error), 1))
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(_INTERRUPTED)


@click.group("calibfeed", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="calibfeed")
def main() -> None:
    """Prepare LLM calibration data once, and feed it to every rank of every job.

    \b
    Example:
      calibfeed prepare chats.jsonl --tokenizer Qwen/Qwen3-8B --num-samples 512
      calibfeed ls
    """
