"""A real server process on loopback."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from harness.ports import reserved_address


def wait_for(condition, seconds=120):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return value


class Server:
    """`flags` are the command line's, as in `max_seq_len=8`. A restart keeps address and cache."""

    def __init__(self, folder, *, cache_dir=None, env=None, prefix=(), **flags):
        Path(folder).mkdir(parents=True, exist_ok=True)
        self.cache_dir = Path(cache_dir or Path(folder) / "cache")
        self.log_path = Path(folder) / "server.log"
        self.address = flags.pop("listen", None) or reserved_address(self)
        self.flags = {"log_format": "json", **flags}
        self.env = env or {}
        self.prefix = prefix
        self.process = None

    def start(self):
        command = [*self.prefix, sys.executable, "-m", "calibfeed_server"]
        flags = {"listen": self.address, "cache_dir": self.cache_dir, **self.flags}
        for name, given in flags.items():
            for value in given if isinstance(given, list) else [given]:
                command.append("--" + name.replace("_", "-"))
                if value is not True:
                    command.append(str(value))
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=log, text=True, env=os.environ | self.env
            )
        line = self.process.stdout.readline()
        assert line.startswith("listening on "), self.log()
        self.address = line.removeprefix("listening on ").strip()
        return self

    def stop(self, how=signal.SIGTERM):
        """Returns the exit status."""
        self.process.send_signal(how)
        self.process.stdout.close()
        return self.process.wait(120)

    def kill(self):
        return self.stop(signal.SIGKILL)

    def workers(self):
        """The server's children, once each runs its own program.

        Until then the server waits for the child, so stopping the child would stop the server too.
        """
        server = psutil.Process(self.process.pid)
        children = server.children()
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                wait_for(lambda child=child: child.cmdline() != server.cmdline())
        return children

    def log(self):
        return self.log_path.read_text()

    def events(self, name):
        """The structured log's entries of one kind, such as "build_finished"."""
        entries = [json.loads(line) for line in self.log().splitlines() if line.startswith("{")]
        return [entry for entry in entries if entry.get("event") == name]
