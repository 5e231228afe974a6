"""Starts a server, and runs one job twice: four ranks in two groups, on Python's own manual."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics


@contextmanager
def serving(folder: Path) -> Iterator[str]:
    """A server on a free port, with its cache and its log in `folder`. Yields its address."""
    command = [sys.executable, "-m", "calibfeed_server", "--listen", "127.0.0.1:0"]
    command += ["--cache-dir", str(folder / "cache"), "--log-format", "json"]
    with (
        (folder / "server.log").open("w") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as server,
    ):
        try:
            assert server.stdout
            line = server.stdout.readline()
            if not line:
                sys.exit(f"The server did not start:\n{(folder / 'server.log').read_text()}")
            yield line.removeprefix("listening on ").strip()
        finally:
            server.terminate()


def count_builds(folder: Path) -> int:
    lines = (folder / "server.log").read_text().splitlines()
    entries = [json.loads(line) for line in lines if line.startswith("{")]
    return sum(entry.get("event") == "build_finished" for entry in entries)


def run_job(address: str, source: Path) -> None:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "4"]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    torchrun += ["--local-addr", "127.0.0.1"]
    script = Path(__file__).with_name("show_shares.py")
    environment = os.environ | {"CALIBFEED_SERVER": address, "OMP_NUM_THREADS": "1"}
    subprocess.run([*torchrun, str(script), str(source)], env=environment, check=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as name, serving(Path(name)) as address:
        folder = Path(name)
        source = folder / "manual.jsonl"
        source.write_text("".join(json.dumps({"text": text}) + "\n" for text in topics.values()))
        print(f"A server listens on {address}. The source has {len(topics)} records.")
        for run in ("First", "Second"):
            print(f"\n{run} run: four ranks in two groups ask for the same recipe.", flush=True)
            before = count_builds(folder)
            run_job(address, source)
            builds = count_builds(folder) - before
            outcome = "cache miss" if builds else "cache hit"
            print(f"Builds on the server: {builds} ({outcome})")


if __name__ == "__main__":
    main()
