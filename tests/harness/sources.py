"""Reads sources in the test's own process, as a server and its worker would."""

import csv
import hashlib
import io
import itertools
import json
import tempfile
from pathlib import Path

import pyarrow as pa

from calibfeed.recipe import File, Files, Recipe, Source
from calibfeed_server.compat.table import RULES
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.sources.access import Access
from calibfeed_server.sources.opening import open_records
from calibfeed_server.sources.resolving import resolve
from calibfeed_server.store.local.memo import Memo
from calibfeed_server.store.local.uploads import Uploads
from calibfeed_server.store.scratch import Scratch
from harness.old_packages import arrow_table

RECIPE_OPTIONS = ("shuffle", "seed", "compat")


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def csv_bytes(rows, **options):
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(rows[0]), **options)
    writer.writeheader()
    writer.writerows(rows)
    return buffer.getvalue().encode()


def arrow_bytes(rows, new=pa.ipc.new_stream, **options):
    data, buffer = arrow_table(rows), io.BytesIO()
    with new(buffer, data.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(data, max_chunksize=70)
    return buffer.getvalue()


class Bench:
    """One cache folder. A source is a string, or a dict of a caller's file names and bytes."""

    def __init__(self, folder, **settings):
        self.folder = Path(folder)
        for name in ("memo", "uploads", "tmp"):
            (self.folder / name).mkdir(parents=True, exist_ok=True)
        scratch = Scratch(self.folder / "tmp")
        settings = Settings(cache_dir=self.folder, **settings)
        uploads = Uploads(self.folder / "uploads", scratch, settings)
        self.access = Access(settings, Memo(self.folder / "memo", scratch), uploads)
        self.stream = None

    def having(self, **settings):
        """A server with other settings over the same cache."""
        return Bench(self.folder, **settings)

    def resolve(self, given, **options):
        if isinstance(given, dict):
            given = Files("upload", tuple(self._upload(*item) for item in given.items()))
        return resolve(Source(given, **options), self.access)

    def records(self, given, limit=None, **options):
        """In the file's order, unless shuffle=True. `stream` keeps the notes."""
        recipe = {"shuffle": False} | {k: options.pop(k) for k in RECIPE_OPTIONS if k in options}
        return self.read(self.resolve(given, **options), limit, **recipe)

    def read(self, resolved, limit=None, **options):
        recipe = Recipe(resolved.source, tokenizer="unused", num_samples=limit, **options)
        rules = RULES[recipe.compat](resolved)
        with (
            tempfile.TemporaryDirectory(dir=self.folder) as scratch,
            open_records(resolved, self.access, Path(scratch), recipe, rules) as self.stream,
        ):
            return list(itertools.islice(self.stream.records, limit))

    def values(self, given, limit=None, **options):
        records = self.records(given, limit, **options)
        assert [record.problem for record in records if record.problem] == []
        return [record.value for record in records]

    def both_ways(self, given, **options):
        """The values, after checking that reading by index agrees with reading in sequence."""
        shuffled = self.records(given, shuffle=True, **options)
        records = self.records(given, **options)
        assert sorted(shuffled, key=lambda record: (record.file, record.index)) == records
        return [record.problem or record.value for record in records]

    def _upload(self, name, data):
        data = data.encode() if isinstance(data, str) else data
        digest = hashlib.sha256(data).hexdigest()
        self.access.uploads.path(digest).write_bytes(data)
        return File(name, digest, len(data))


def files_in(folder):
    paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
