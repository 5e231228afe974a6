"""The private server that a process starts when it names none."""

import collections
import contextlib
import importlib.util
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from typing import IO

from calibfeed.contract.errors import Unavailable

log = logging.getLogger("calibfeed")

SERVER_COMMAND = (sys.executable, "-m", "calibfeed_server")

_SERVER_PACKAGES = ("pyarrow", "transformers", "uvloop", "grpc_health", "prometheus_client")
# A Unix socket's path has room for about 100 bytes.
_LONGEST_TEMP_FOLDER = 70
_EXIT_SECONDS = 5


def server_installed() -> bool:
    return all(
        sys.modules.get(name) is not None or importlib.util.find_spec(name) is not None
        for name in _SERVER_PACKAGES
    )


def server_environment() -> dict[str, str]:
    """A server's variables: the caller's, without the key that is for `generate` alone."""
    kept = {name: value for name, value in os.environ.items() if name != "OPENAI_API_KEY"}
    return {**kept, "PYTHONSAFEPATH": "1"}  # Or it imports a datasets.py in the current folder.


class EmbeddedServer:
    """A server process that ends when its standard input closes, however this process ends."""

    def __init__(self, cache_dir: str) -> None:
        if not server_installed():
            raise Unavailable(
                "No server is named, and this installation cannot run one. Pass server= (or set "
                "CALIBFEED_SERVER), or run: pip install 'calibfeed[server]'"
            )
        self._folder = _private_folder()
        self._ready = False
        self._last_words: collections.deque[str] = collections.deque(maxlen=20)
        self.address = f"unix:{self._folder}/socket"
        flags = ["--listen", self.address, "--cache-dir", cache_dir, "--log-level", "warning"]
        self._process = subprocess.Popen(
            [*SERVER_COMMAND, *flags, "--embedded"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            # A buffered pipe has a lock, which a forked child could inherit while it is held.
            bufsize=0,
            env=server_environment(),
            # Python 3.10 does not know PYTHONSAFEPATH.
            cwd=self._folder if sys.version_info < (3, 11) else None,
            # Ctrl-C in a terminal or a notebook goes to the whole process group.
            start_new_session=True,
        )
        self._relay = threading.Thread(
            target=self._relay_log, args=(self._process.stderr,), name="calibfeed-log", daemon=True
        )
        self._relay.start()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def wait_until_listening(self) -> None:
        if self._ready:
            return
        assert self._process.stdout is not None
        self._ready = any(b"listening on " in line for line in self._process.stdout)
        if not self._ready:
            self.stop()
            self._relay.join(_EXIT_SECONDS)
            said = "\n".join(self._last_words) or f"exit status {self._process.returncode}"
            raise Unavailable(f"The embedded server did not start: {said}")

    def stop(self) -> None:
        self.disown()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        shutil.rmtree(self._folder, ignore_errors=True)

    def disown(self) -> None:
        """Closes this process's pipes to the server, which ends once no process has them open."""
        for pipe in (self._process.stdin, self._process.stdout):
            assert pipe is not None
            pipe.close()

    def _relay_log(self, pipe: IO[bytes]) -> None:
        with pipe:
            for raw in pipe:
                line = raw.decode(errors="replace").rstrip()
                self._last_words.append(line)
                if self._ready:
                    log.warning("calibfeed server: %s", line)


def _private_folder() -> str:
    short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_FOLDER
    return tempfile.mkdtemp(prefix="calibfeed-", dir=None if short else "/tmp")
