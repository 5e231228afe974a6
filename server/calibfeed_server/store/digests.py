"""SHA-256 of files and of JSON values."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from calibfeed.contract.digests import file_digest, signature_of

__all__ = ["file_digest", "json_digest", "signature"]


def json_digest(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), check_circular=False)
    return hashlib.sha256(text.encode()).hexdigest()


def signature(path: Path | str) -> str:
    return signature_of(os.stat(path))
