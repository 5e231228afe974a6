"""Small facts that save work, such as the commit that a branch pointed to."""

import contextlib
import json
import logging
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from calibfeed_server.store.digests import json_digest
from calibfeed_server.store.scratch import Scratch

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Remembered:
    value: Any
    written: float

    @property
    def age(self) -> float:
        return time.time() - self.written


class Memo:
    """JSON values under JSON keys. A lost or damaged one is simply absent."""

    def __init__(self, root: Path, scratch: Scratch) -> None:
        self.root = root
        self._scratch = scratch

    def _path(self, key: Any) -> Path:
        return self.root / f"{json_digest([FORMAT_VERSION, key])}.json"

    def get(self, key: Any) -> Remembered | None:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(self._path(key).read_bytes())
            if stored["checksum"] == json_digest([stored["value"], stored["written"]]):
                return Remembered(stored["value"], stored["written"])
        return None

    def put(self, key: Any, value: Any) -> None:
        written = time.time()
        stored = {"value": value, "written": written, "checksum": json_digest([value, written])}
        try:
            with self._scratch.folder() as folder:
                (folder / "memo").write_text(json.dumps(stored))
                (folder / "memo").replace(self._path(key))
        except OSError as error:
            log.warning("Could not write to %s: %s", self.root, error)
