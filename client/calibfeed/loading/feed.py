"""All that a loader knows of its table. It holds no channel, so it can be copied and pickled."""

import contextlib
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from calibfeed.contract.errors import CalibfeedError, NotFound
from calibfeed.contract.live import is_live_digest
from calibfeed.transport.connection import Connection
from calibfeed.v1 import dataset_pb2

T = TypeVar("T")


@dataclass(frozen=True)
class Feed:
    connection: Connection
    id: str
    digest: str
    num_rows: int
    manifest: dict[str, Any]
    rebuild: Callable[[int], Any] | None  # Takes a pipeline version, and gives a manifest.

    @property
    def live(self) -> bool:
        """Whether the table was live when it was looked up. Then `num_rows` is only a start."""
        return is_live_digest(self.digest)

    def after_seal(self, live_id: str) -> "Feed | None":
        """What a live table has become, or None if it is still open or has been removed."""
        with contextlib.suppress(NotFound):
            request = dataset_pb2.GetDatasetRequest(id=live_id)
            now = self.connection.call("GetDataset", request).dataset
            if not is_live_digest(now.digest):
                manifest = json.loads(now.manifest_json)
                return Feed(self.connection, now.id, now.digest, now.num_rows, manifest, None)
        return None

    def read(self, method: str, request: Any, consume: Callable[[Iterable[Any]], T]) -> T:
        """Reads this table by `Connection.stream`. An evicted table is built again."""
        return restoring([self], lambda: self.connection.stream(method, request, consume))

    def restore(self) -> None:
        """Build the table again if it was evicted. Raises if the server cannot have these rows."""
        served = self._served_digest()
        if served == self.digest or (self.live and served):
            return
        if self.live:
            raise NotFound(f"The live table {self.id} has been removed.")
        gone = f"The data set {self.id} is no longer in the server's cache"
        remedy = "Prepare it again and make a new loader; `calibfeed pin` prevents eviction."
        if self.rebuild is None and (origin := self.manifest.get("origin")):
            raise NotFound(
                f"{gone}. It was {origin['kind']}, so it cannot be built again: import an export "
                "of it, and this loader can go on."
            )
        if self.rebuild is None:
            raise NotFound(f"{gone}, and this loader does not have its recipe. {remedy}")
        pipeline = self.manifest["identity"]["pipeline"]
        try:
            rebuilt = self.rebuild(pipeline)
        except CalibfeedError as error:
            raise type(error)(f"{gone}, and building it again failed: {error}") from error
        if rebuilt["id"] != self.id:
            upgraded = rebuilt["identity"]["pipeline"] != pipeline
            why = "the server was upgraded" if upgraded else "a source or the tokenizer has changed"
            raise NotFound(f"{gone}, and its recipe now gives {rebuilt['id']}: {why}. {remedy}")
        # No table at all means another eviction or another replica, which the next Fetch meets.
        if self._served_digest() not in (self.digest, None):
            raise NotFound(f"{gone}, and its recipe did not give the same rows again. {remedy}")

    def _served_digest(self) -> str | None:
        try:
            found = self.connection.call("GetDataset", dataset_pb2.GetDatasetRequest(id=self.id))
        except NotFound:
            return None
        return str(found.dataset.digest)


def restoring(feeds: Sequence[Feed], call: Callable[[], T]) -> T:
    """Makes a call that needs these tables, and again after building any that were evicted."""
    try:
        return call()
    except NotFound:
        if all(feed.rebuild is None for feed in feeds):
            raise
    for feed in feeds:
        feed.restore()
    return call()
