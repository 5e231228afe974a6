"""Servers and programs in processes of their own, and what they cost. This needs Linux."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.run import ROOT

MIB = 1024**2


class Process:
    """Ends with the `with` block. What it says on standard error is shown only if it fails."""

    def __init__(self, command: list[str], folder: Path, **variables: str) -> None:
        self.started = time.perf_counter()
        self._log = (folder / "stderr.log").open("a+")
        self._popen = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            cwd=ROOT,
            env=os.environ | variables,
        )
        self.pid = self._popen.pid

    def line(self, prefix: str) -> str:
        assert self._popen.stdout
        for line in self._popen.stdout:
            if line.startswith(prefix):
                return line.removeprefix(prefix).strip()
        self._log.seek(0)
        raise RuntimeError(f"{self._popen.args!s:.200} ended early:\n{self._log.read()[-4000:]}")

    def tell(self) -> None:
        print(file=self._popen.stdin, flush=True)

    def wait(self) -> float:
        """Lets it end by itself, and returns the seconds that it lived."""
        self._popen.communicate()
        if self._popen.returncode:
            self.line("\0")
        return time.perf_counter() - self.started

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *error: object) -> None:
        with self._log, self._popen:
            self._popen.terminate()


@dataclass(frozen=True)
class Server:
    address: str
    cache: Path
    process: Process


@contextlib.contextmanager
def server(folder: Path) -> Iterator[Server]:
    """A calibfeed server with its default settings, on loopback."""
    cache = folder / "server-cache"
    flags = ["--listen", "127.0.0.1:0", "--cache-dir", str(cache)]
    with Process([sys.executable, "-m", "calibfeed_server", *flags], folder) as process:
        yield Server(process.line("listening on "), cache, process)


def program(name: str, job: dict[str, Any], folder: Path, *, peer: str | None = None) -> Process:
    """One of `programs`, with its caches in `folder`, and in the environment of `peer`."""
    python = ROOT / ".envs" / peer / "bin" / "python" if peer else sys.executable
    return Process(
        [str(python), "-m", f"benchmarks.programs.{name}", json.dumps(job, default=str)],
        folder,
        CALIBFEED_CACHE_DIR=str(folder / "client-cache"),
        HF_DATASETS_CACHE=str(folder / "datasets-cache"),
    )


@dataclass(frozen=True)
class Timed:
    """What `programs.stopwatch` reports."""

    first: float
    last: float
    cpu: float
    rows: list[str]


def together(programs: list[Process]) -> list[Timed]:
    """Starts programs that have said that they are ready, and waits for their results."""
    for each in programs:
        each.tell()
    return [Timed(**json.loads(each.line("result "))) for each in programs]


def alone(started: Process) -> tuple[Timed, float]:
    """A program's result, and the seconds of its whole process."""
    with started:
        (timed,) = together([started])
        return timed, started.wait()


def descendants(process: Process) -> list[int]:
    return [child.pid for child in psutil.Process(process.pid).children(recursive=True)]


@contextlib.contextmanager
def paused(*processes: Process) -> Iterator[None]:
    """Stops the processes and their descendants meanwhile, since some use the CPU when idle."""
    pids = [pid for process in processes for pid in (process.pid, *descendants(process))]

    def send(number: int) -> None:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # Or they would stay stopped.
    try:
        send(signal.SIGSTOP)
        yield
    finally:
        send(signal.SIGCONT)
        signal.signal(signal.SIGTERM, before)


def cpu_seconds(*processes: Process) -> float:
    """With their descendants. The kernel's clock for a process is finer than /proc's ticks."""
    pids = [pid for process in processes for pid in (process.pid, *descendants(process))]
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def memory(pid: int, field: str) -> float:
    """A field of /proc/PID/status, in MiB."""
    (kib,) = re.findall(rf"^{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text(), re.M)
    return int(kib) / 1024
