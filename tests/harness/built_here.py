"""Builds a table from a source in the test's own process, with any executor."""

import pickle
import shutil
import tempfile
from pathlib import Path

from calibfeed.recipe import Recipe, Source
from calibfeed_server.compat.table import RULES
from calibfeed_server.pipeline.build import Input, build_table
from calibfeed_server.sources.opening import open_records
from calibfeed_server.sources.resolving import resolve
from harness.tables import word_tokenizer


def copied(value):
    return pickle.loads(pickle.dumps(value))


def built(bench, given, executor, tokenizer=None, **options):
    """The files and the report of a table."""
    resolved = resolve(given, bench.access) if isinstance(given, Source) else bench.resolve(given)
    recipe = Recipe(resolved.source, tokenizer="unused", **{"num_samples": None, **options})
    rules, tokenizer = RULES[recipe.compat](resolved), tokenizer or word_tokenizer()
    scratch, folder = (Path(tempfile.mkdtemp(dir=bench.folder)) for _ in range(2))
    opening = {
        "media": bool(tokenizer.processor),
        "vocabulary": lambda: tokenizer.reference.get_vocab(),
    }
    with open_records(resolved, bench.access, scratch, recipe, rules, **opening) as stream:
        inputs, settings = [Input(resolved.source, stream, rules)], bench.access.settings
        result = build_table(
            recipe, inputs, tokenizer, folder, settings, lambda *_: None, (), executor
        )
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    shutil.rmtree(folder)
    return files, result.report
