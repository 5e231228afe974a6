"""Commands that must succeed."""

import os
import subprocess


def run(*command, env=None, cwd=None):
    """Returns standard output. `env` adds to the environment."""
    done = subprocess.run(
        [str(part) for part in command],
        env=os.environ | (env or {}),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, f"{command}\n{done.stdout[-3000:]}\n{done.stderr[-6000:]}"
    return done.stdout
