"""Builds and serves one large packed table, and checks every token. It is no part of `make bench`.

Run `python -m benchmarks.billion --tokens 1000000000`. That needs 9 GB of disk, and Linux.
"""

import contextlib
import logging
import os
import re
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np
import psutil

import calibfeed
from benchmarks import corpora, reference, warming
from benchmarks.processes import Process, descendants
from benchmarks.programs.stopwatch import TOKENIZER

SEQ_LEN = 4096

Folder = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--tokens", type=click.IntRange(min=SEQ_LEN), default=10**9, show_default=True)
@click.option("--corpus", type=Folder, help="A folder with docs.jsonl, which is repeated.")
@click.option("--folder", type=Folder, help="Where the source and the cache go.")
def main(tokens: int, corpus: Path | None, folder: Path | None) -> None:
    """Print the time, the rate and the server's peak memory of a build and of one pass."""
    logging.getLogger("calibfeed").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="calibfeed-billion-", dir=folder) as name:
        place, rows = Path(name), tokens // SEQ_LEN
        docs = (corpus or corpora.write(place, rows=10_000)) / corpora.DOCS
        once = _tokens_of(docs)
        _repeat(docs, place / "data" / "docs", times=-(-tokens // len(once)))
        flags = ["--listen", "127.0.0.1:0", "--cache-dir", str(place / "cache")]
        flags += ["--data-root", str(place / "data")]
        with Process([sys.executable, "-m", "calibfeed_server", *flags], place) as server:
            address = server.line("listening on ")
            warming.load_tokenizer(address)
            options = {"fit": "pack", "seq_len": SEQ_LEN, "num_samples": rows, "shuffle": False}
            recipe = calibfeed.Recipe("data://docs", tokenizer=TOKENIZER, **options)
            with _measured("Built", rows * SEQ_LEN, server):
                before = _workers_cpu_seconds(server)
                table = calibfeed.Client(address).prepare(recipe)
            folding = _workers_cpu_seconds(server) - before
            click.echo(f"The process that folds took {folding:,.1f} s of CPU time.")
            with _measured("Served and checked", rows * SEQ_LEN, server):
                _check(table, once, rows)


def _tokens_of(docs: Path) -> Any:
    """All documents as transformers encodes them, each ending in one EOS."""
    from transformers import AutoTokenizer

    tokenizer, parts = AutoTokenizer.from_pretrained(TOKENIZER), []
    texts, eos = [record["text"] for record in corpora.read(docs)], tokenizer.eos_token_id
    for start in range(0, len(texts), 256):
        for ids in tokenizer(texts[start : start + 256], verbose=False)["input_ids"]:
            parts.append(np.array(ids + [eos] * (ids[-1] != eos), np.int32))
    return np.concatenate(parts)


def _repeat(docs: Path, folder: Path, times: int) -> None:
    folder.mkdir(parents=True)
    first = shutil.copyfile(docs, folder / "00000.jsonl")
    for number in range(1, times):
        os.link(first, folder / f"{number:05}.jsonl")


def _check(table: Any, once: Any, rows: int) -> None:
    batch_size, done = 64, 0
    cycle = np.resize(once, len(once) + batch_size * SEQ_LEN)
    for batch in table.numpy(batch_size=batch_size):
        ids, start = batch["input_ids"].ravel(), done % len(once)
        same = np.array_equal(ids, cycle[start : start + len(ids)])
        reference.expect(same, f"the batch from token {done:,}")
        done += len(ids)
    reference.expect(done == rows * SEQ_LEN, "the number of tokens")


@contextlib.contextmanager
def _measured(what: str, tokens: int, server: Process) -> Iterator[None]:
    def taken() -> float:
        return sum(map(_own_mebibytes, [server.pid, *descendants(server)]))

    peak, ended = taken(), threading.Event()

    def watch() -> None:
        nonlocal peak
        while not ended.wait(0.5):
            peak = max(peak, taken())

    threading.Thread(target=watch, daemon=True).start()
    started = time.perf_counter()
    yield
    seconds = time.perf_counter() - started
    ended.set()
    click.echo(
        f"{what} {tokens:,} tokens in {seconds:,.1f} s: {tokens / seconds / 1e6:,.2f} million a "
        f"second. The server's processes took at most {peak:,.0f} MiB together."
    )


def _workers_cpu_seconds(server: Process) -> float:
    """The CPU time of the server's workers, without that of the copies which map for them."""
    times = [worker.cpu_times() for worker in psutil.Process(server.pid).children()]
    return float(sum(each.user + each.system for each in times))


def _own_mebibytes(pid: int) -> float:
    """A process's memory without mapped files. Shared pages are divided among their users."""
    with contextlib.suppress(OSError, ValueError):
        (kib,) = re.findall(r"Pss_Anon:\s*(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())
        return int(kib) / 1024
    return 0.0


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.billion")
