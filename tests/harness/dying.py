"""Servers that kill themselves at a chosen point of their work."""

import signal

import pytest

from calibfeed import Unavailable
from harness.jobs import python_hook


def dying(folder, module, function):
    """Variables that make a server kill itself once, when this function has done its work."""
    code = f"""
import inspect, os, pathlib, sys
if "calibfeed_server" in sys.orig_argv:
    import calibfeed_server.{module} as module
    owner, name = {function!r}.split(".")
    real, mark = getattr(getattr(module, owner), name), pathlib.Path({str(folder / "armed")!r})
    def die():
        if mark.exists():
            mark.unlink()
            os.kill(os.getpid(), 9)
    def plain(*arguments):
        result = real(*arguments)
        return die() or result
    async def awaited(*arguments):
        result = await real(*arguments)
        return die() or result
    setattr(getattr(module, owner), name, awaited if inspect.iscoroutinefunction(real) else plain)
"""
    return python_hook(folder, code)


def kill_during(server, hook, call):
    (hook / "armed").touch()
    with pytest.raises(Unavailable):
        call()
    assert server.process.wait() == -signal.SIGKILL
    server.process.stdout.close()
    server.start()
