"""Builds tables in this process from records in memory, and small tokenizers to build them with."""

import functools
import tempfile
from dataclasses import dataclass
from pathlib import Path

from calibfeed.recipe import Recipe, Source
from calibfeed_server.pipeline.build import build_table
from calibfeed_server.pipeline.tokenizer import Tokenizer, load_tokenizer
from calibfeed_server.records import Record, RecordStream
from calibfeed_server.settings import Settings
from calibfeed_server.store.table import TABLE_FILE, Table


@dataclass
class Result:
    rows: list
    masks: list | None
    segments: list
    records: list
    sources: list
    report: dict
    model: dict
    engine: str
    files: dict


@functools.cache
def loaded(name):
    return load(name)


def load(where, *, trust_remote_code=False, **settings):
    return load_tokenizer(
        str(where),
        revision=None,
        trust_remote_code=trust_remote_code,
        settings=Settings(**settings),
    )


def wrap(reference):
    return Tokenizer(reference, Settings())


def stream(values):
    records = (
        value if isinstance(value, Record) else Record(0, i, f"rows.jsonl line {i + 1}", value)
        for i, value in enumerate(values)
    )
    return RecordStream(records, ["rows.jsonl"], "in order")


def build(values, tokenizer, *, source=None, **options):
    """`source` holds the options of the Source. `num_samples` is None unless given."""
    return build_mix([(values, source or {})], tokenizer, **options)


def build_mix(parts, tokenizer, *, settings=None, progress=lambda kept, read: None, **options):
    sources = [Source(**{"path": f"source{i}", **given}) for i, (_, given) in enumerate(parts)]
    recipe = Recipe(sources, tokenizer="unused", **{"num_samples": None, **options})
    inputs = [(source, stream(values)) for source, (values, _) in zip(sources, parts, strict=True)]
    tokenizer = loaded(tokenizer) if isinstance(tokenizer, str) else tokenizer
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        built = build_table(recipe, inputs, tokenizer, folder, settings or Settings(), progress)
        table = Table(folder / TABLE_FILE)
        files = {path.name: path.read_bytes() for path in folder.iterdir()}

    def lists(column):
        return column and [column[row].tolist() for row in range(built.num_rows)]

    columns = map(lists, (table.input_ids, table.loss_mask, table.segments, table.record_indexes))
    return Result(*columns, table.source.tolist(), built.report, built.model, built.engine, files)
