"""`tokenizer="table://NAME"`: a tokenizer's files, made from the copy that a table keeps.

They have the vocabulary and the special tokens, which is all that cutting and packing rows needs.
"""

import json
from pathlib import Path

import zstandard
from cachetools import LRUCache

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.recipe import File, Files
from calibfeed.contract.table_addresses import SCHEME
from calibfeed_server.store import locks
from calibfeed_server.store.digests import json_digest
from calibfeed_server.store.local.readers import Opened
from calibfeed_server.store.local.uploads import Uploads
from calibfeed_server.store.manifest import TOKENIZER_FILE

_made: LRUCache[str, tuple[File, ...]] = LRUCache(256)


def tokenizer_files(opened: Opened, uploads: Uploads, holder: Path) -> Files:
    """Stores the files as uploads, which stay while the scratch folder `holder` does. It blocks."""
    label, manifest = SCHEME + opened.manifest["id"], opened.manifest
    if TOKENIZER_FILE not in manifest["files"]:
        raise InvalidRequest(
            f"{label} keeps no copy of its tokenizer, which is written in Python. Pass tokenizer= "
            f"(--tokenizer): it was {manifest['recipe']['tokenizer']['path']}."
        )
    key = json_digest([manifest["files"][TOKENIZER_FILE], manifest["model"]])
    with locks.between_threads(__name__):  # The ranks of a job ask at once, and one copy will do.
        files = _made.get(key)
        if not files or not all(uploads.has(file.digest) for file in files):
            contents = _contents(opened).items()
            files = _made[key] = tuple(_stored(name, data, uploads) for name, data in contents)
    uploads.hold([file.digest for file in files], holder)
    return Files(label, files)


def _contents(opened: Opened) -> dict[str, bytes]:
    definition = zstandard.decompress((opened.folder / TOKENIZER_FILE).read_bytes())
    added = {token["id"]: token["content"] for token in json.loads(definition)["added_tokens"]}
    model = opened.manifest["model"]
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "padding_side": model["padding_side"],
        "model_input_names": model["model_input_names"],
    }
    for role in ("bos_token", "eos_token", "pad_token"):
        if token := added.get(model[f"{role}_id"]):
            config[role] = token
    return {"tokenizer.json": definition, "tokenizer_config.json": json.dumps(config).encode()}


def _stored(name: str, data: bytes, uploads: Uploads) -> File:
    with uploads.receive() as incoming:
        incoming.write(data)
        return File(name, incoming.commit(), len(data))
