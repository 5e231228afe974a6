"""New virtual environments, made as the Makefile makes them."""

from harness.commands import run
from harness.programs import ROOT, program

LOCKS = ROOT / "requirements"


def install(folder, *arguments):
    """Runs `uv pip install` for a new environment in `folder`, and returns its interpreter."""
    program("uv", environment="uv")
    run(LOCKS / "install", folder / "venv", "--no-compile-bytecode", *arguments, cwd=folder)
    return folder / "venv" / "bin" / "python"
