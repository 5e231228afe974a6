"""The metadata in which an export names its table and its tokenizer, and the check of it."""

import json
from collections.abc import Mapping

from calibfeed.contract.errors import InvalidRequest
from calibfeed_server.store.digests import json_digest
from calibfeed_server.store.manifest import Manifest, refuse_newer

KEY = "calibfeed"
FORMAT_VERSION = 1

Vocabulary = Mapping[str, int]


def make(manifest: Manifest, vocabulary: Vocabulary | None) -> dict[str, str]:
    """A table has no copy of a vocabulary whose tokenizer is written in Python."""
    label = {
        "format_version": FORMAT_VERSION,
        "id": manifest["id"],
        "tokenizer": manifest["recipe"]["tokenizer"]["path"],
        "vocab_size": manifest["model"]["vocab_size"],
        "vocabulary": vocabulary and _digest(vocabulary),
    }
    return {KEY: json.dumps(label)}


def check(text: bytes, file: str, vocabulary: Vocabulary) -> None:
    """Raises if the file with this label holds the ids of another vocabulary."""
    try:
        label = json.loads(text)
        refuse_newer(int(label["format_version"]), f"The export {file}", FORMAT_VERSION)
        name, size, digest = (label[key] for key in ("tokenizer", "vocab_size", "vocabulary"))
    except (ValueError, KeyError, TypeError):
        raise InvalidRequest(f"{file} has damaged {KEY!r} metadata. Export it again.") from None
    if digest != _digest(vocabulary) if digest else size != max(vocabulary.values()) + 1:
        raise InvalidRequest(
            f"{file} was exported with the tokenizer {name!r:.200}, and this one has another "
            "vocabulary, so its ids would mean other words. Pass that tokenizer, or prepare the "
            "table's own sources with this one."
        )


def _digest(vocabulary: Vocabulary) -> str:
    return json_digest(sorted(vocabulary.items()))
