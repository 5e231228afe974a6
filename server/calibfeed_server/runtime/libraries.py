"""The versions of the libraries that are installed."""

import functools
import hashlib
from importlib import metadata
from pathlib import Path


@functools.cache
def library_version(name: str) -> str | None:
    """The version of a distribution, read without importing it. None if it is not installed."""
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


@functools.cache
def source_digest() -> str:
    """A digest of the server's own code. Only processes that agree on it can share pickles."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
