"""Programs that the Makefile installs under .envs/."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def program(name, environment="tools"):
    """The path of a program. Without it a test is skipped, but never in CI."""
    path = ROOT / ".envs" / environment / "bin" / name
    if not path.exists():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"{name} is not installed; run `make .envs/{environment}/.ready`")
    return str(path)
