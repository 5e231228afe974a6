"""All documents of a file packed into rows, beside only parsing and encoding them."""

import gzip
import json
import os
import re
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

import calibfeed
from benchmarks import builds, corpora, reference
from benchmarks.processes import program
from benchmarks.programs.stopwatch import SEQ_LEN, TOKENIZER
from benchmarks.results import Figure, Row
from benchmarks.run import Run
from calibfeed_server.store.table import TABLE_FILE, Table

_CHECKED_ROWS = 32


def measure(run: Run) -> Iterator[Row]:
    yield _row("All documents, packed", run.corpus / corpora.DOCS, run, 0.6)
    if data := os.environ.get("CALIBFEED_TEST_DATA"):
        texts = list(_real_texts(Path(data)))
        source = run.folder / "real.jsonl"
        lines = (json.dumps({"text": text}) + "\n" for text in texts[: run.size(len(texts))])
        source.write_text("".join(lines))
        yield _row(f"{source.stat().st_size / 1e6:.1f} MB of real text, packed", source, run, None)


def _real_texts(data: Path) -> Iterator[str]:
    """Web pages, articles and code, none of it twice."""
    yield from (record["text"] for record in corpora.read(data / "prose/c4_sample.jsonl"))
    for name in ("wikitext2_test.raw", "wikitext2_valid_unk.txt"):
        articles = re.split(r"\n(?= = [^=])", (data / "prose" / name).read_text("utf-8"))
        yield from filter(str.strip, articles)
    yield from (f"{r['text']}\n{r['code']}" for r in corpora.read(data / "code/mbpp.jsonl"))
    for line in gzip.decompress((data / "code/humaneval.jsonl.gz").read_bytes()).splitlines():
        yield json.loads(line)["prompt"]


def _row(work: str, source: Path, run: Run, bound: float | None) -> Row:
    definition = run.folder / "tokenizer.json"
    AutoTokenizer.from_pretrained(TOKENIZER).backend_tokenizer.save(str(definition))
    ours, theirs = [], []
    for _ in range(run.repeats):
        seconds, kept = _build(source, run)
        job = {"source": source, "definition": definition}
        with run.scratch() as folder, program("with_fastokens", job, folder) as peer:
            alone, tokens = map(float, peer.line("encoded ").split())
        # Each document gains an EOS, and the last row's worth may be left over.
        reference.expect(0 <= tokens + len(corpora.read(source)) - kept < SEQ_LEN, "calibfeed")
        ours.append(tokens / seconds / 1e6)
        theirs.append(tokens / alone / 1e6)
    other = Figure("json.loads and fastokens", "M tokens/s", theirs)
    return Row(work, Figure("calibfeed", "M tokens/s", ours), other, bound=bound)


def _build(source: Path, run: Run) -> tuple[float, int]:
    """The seconds and tokens of a build on a new server that has the tokenizer and the file."""
    recipe = calibfeed.Recipe(
        source, tokenizer=TOKENIZER, num_samples=None, seq_len=SEQ_LEN, fit="pack"
    )
    with (
        run.scratch() as folder,
        builds.ready_server(folder) as server,
        calibfeed.Client(server.address) as client,
    ):
        client.prepare(replace(recipe, num_samples=1))
        started = time.perf_counter()
        built = client.prepare(recipe)
        seconds = time.perf_counter() - started
        _check(Table(server.cache / "tables" / built.id / TABLE_FILE), source)
        return seconds, built.report["tokens"]


def _check(table: Table, source: Path) -> None:
    """The first rows are their documents as transformers encodes them, each followed by EOS."""
    tokenizer, records = AutoTokenizer.from_pretrained(TOKENIZER), corpora.read(source)
    rows = range(min(table.num_rows, _CHECKED_ROWS))
    indexes = dict.fromkeys(int(index) for row in rows for index in table.record_indexes[row])
    encoded = tokenizer([records[index]["text"] for index in indexes], verbose=False)["input_ids"]
    expected = [token for ids in encoded for token in (*ids, tokenizer.eos_token_id)]
    found = np.concatenate([table.input_ids[row] for row in rows]).tolist()
    reference.expect(found == expected[: len(found)], "calibfeed")
