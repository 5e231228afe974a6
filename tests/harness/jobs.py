"""Small recipes with known rows, and callers that speak gRPC without the client's retries."""

import contextlib
import hashlib
import json
import os
import random

import grpc
import numpy as np

import calibfeed
from calibfeed.v1 import dataset_pb2, service_pb2_grpc
from harness.models import SMOL

LOOPING_TEMPLATE = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
# Without these two capabilities, root obeys a file's mode like any other account.
AS_A_USER = ("setpriv", "--bounding-set=-dac_override,-dac_read_search") if not os.geteuid() else ()


def token_file(path, rows=16, length=32, seed=0):
    """Writes pre-tokenized rows, so the right table is known without a tokenizer."""
    rng = np.random.default_rng(random.Random(seed).getrandbits(32))
    ids = rng.integers(100, 49_000, (rows, length)).tolist()
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in ids))
    return ids


def all_of(path, **options):
    """The recipe that gives `token_file`'s rows."""
    options = {"num_samples": None, "shuffle": False, **options}
    return calibfeed.Recipe(path, tokenizer=SMOL, **options)


def rows_of(dataset, **options):
    return [row for batch in dataset.numpy(**options) for row in batch["input_ids"].tolist()]


def stored_files(cache_dir):
    """Tables, uploads and work in progress."""
    folders = ("tables", "uploads", "tmp", "locks", "damaged")
    return sorted(path for name in folders for path in (cache_dir / name).rglob("*"))


def leftovers(cache_dir):
    """What a failed build must not leave. Its uploads stay, for the corrected call."""
    return [path for path in stored_files(cache_dir) if path.parent != cache_dir / "uploads"]


@contextlib.contextmanager
def raw_stub(server, kind=service_pb2_grpc.CalibfeedServiceStub):
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(server.address, options) as channel:
        yield kind(channel)


def raw_upload(stub, data):
    digest = hashlib.sha256(data).hexdigest()
    stub.Upload(iter([dataset_pb2.UploadRequest(digest=digest, size=len(data), data=data)]))
    return digest


def prepare_request(data, name="rows.jsonl", **options):
    file = {"name": name, "digest": hashlib.sha256(data).hexdigest(), "size": len(data)}
    recipe = {
        "sources": [{"location": {"files": {"files": [file]}}}],
        "tokenizer": {"name": SMOL},
        "num_samples": 0,
        "shuffle": False,
    }
    return dataset_pb2.PrepareRequest(recipe=recipe | options)


def many_token_files(folder):
    """Fills a folder with so many files that a server remembers its answer. Returns their rows."""
    folder.mkdir()
    return [token_file(folder / f"file-{n:03}.jsonl", 1, 8, n % 2)[0] for n in range(240)]


def remembered_answers(cache_dir):
    return [path for path in cache_dir.glob("memo/*") if b"manifest_digest" in path.read_bytes()]


def python_hook(folder, code):
    """Variables that make a Python process run `code` as it starts."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))}


def chat_recipe(template):
    source = calibfeed.Source(rows=[{"messages": [{"role": "user", "content": "ping"}]}])
    return calibfeed.Recipe(source, tokenizer=SMOL, num_samples=1, chat_template=template)


def frozen_worker(server):
    """Stops a warm worker, so that the next build hangs until the test lets it go on."""
    calibfeed.Client(server.address).prepare(chat_recipe(None))
    (worker,) = server.workers()
    worker.suspend()
    return worker


def until_stage(call, stage):
    for update in call:
        if update.progress.stage == stage:
            return
    raise AssertionError(f"the call ended before {stage!r}")


def fill(disk, free):
    space = os.statvfs(disk)
    (disk / "filler").write_bytes(bytes(space.f_bavail * space.f_frsize - free))
