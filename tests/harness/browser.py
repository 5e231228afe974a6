"""Headless Chromium on a local file. No name resolves, so it can reach nothing."""

import os
import shutil
import tempfile

import pytest

from harness.commands import run

_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


def chromium(page, *flags):
    """Returns standard output. Without Chromium a test is skipped, but never in CI."""
    program = shutil.which("google-chrome") or shutil.which("chromium")
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        return run(program, *_FLAGS, *as_root, f"--user-data-dir={profile}", *flags, page.as_uri())
