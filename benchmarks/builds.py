"""The two recipes that the groups build, and calibfeed's cold runs of them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import corpora, reference, warming
from benchmarks.processes import Server, Timed, alone, program, server
from benchmarks.programs.stopwatch import SEQ_LEN, TOKENIZER
from benchmarks.programs.with_bare_build import shuffled
from benchmarks.run import Run

Job = dict[str, Any]


def docs_job(run: Run) -> Job:
    filters = {"fit": "full", "max_token_share": 0.5}
    return _job(run.corpus / corpora.DOCS, run.size(128)) | filters | {"batch_size": 8}


def chats_job(run: Run) -> Job:
    return _job(run.corpus / corpora.CHATS, run.size(512))


def _job(source: Path, rows: int) -> Job:
    return {"source": source, "tokenizer": TOKENIZER, "num_samples": rows, "seq_len": SEQ_LEN}


@contextlib.contextmanager
def ready_server(folder: Path) -> Iterator[Server]:
    """A new one each time, so that not even the tokenizer's cache of words has seen the corpus."""
    with server(folder) as started:
        warming.load_tokenizer(started.address)
        yield started


def new_client(job: Job, named: Server, folder: Path) -> Timed:
    """A new process that has done its imports. It remembers digests in `folder`."""
    options = job | {"server": named.address, "imports_apart": True}
    timed, _ = alone(program("with_calibfeed", options, folder))
    reference.check_sample(timed.rows, job["source"], named.cache, job["num_samples"])
    return timed


def bare_steps(job: Job, run: Run) -> float:
    """Seconds of a cold build by `with_bare_build`, which leaves out all that it may."""
    with run.scratch() as folder:
        timed, _ = alone(program("with_bare_build", job | {"folder": folder}, folder))
    order = shuffled(len(corpora.read(job["source"])))
    rows = (reference.encoded(job["source"], [index])[0] for index in order)
    # `in` moves along the rows, so this finds the given ones in their order, with any gaps.
    right = len(timed.rows) == job["num_samples"] and all(row in rows for row in timed.rows)
    reference.expect(right, "The bare steps")
    return timed.last


def first_ever(job: Job, run: Run) -> float:
    """Seconds of a whole process that starts its own server over an empty cache."""
    with run.scratch() as folder:
        timed, seconds = alone(program("with_calibfeed", job, folder))
        cache = folder / "client-cache"
        reference.check_sample(timed.rows, job["source"], cache, job["num_samples"])
    return seconds
