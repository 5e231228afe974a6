"""All that a loader knows of its table. It holds no channel, so it can be copied and pickled."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from calibfeed.connection import Connection
from calibfeed.errors import CalibfeedError, NotFound
from calibfeed.v1 import dataset_pb2


@dataclass(frozen=True)
class Feed:
    connection: Connection
    id: str
    digest: str
    num_rows: int
    manifest: dict[str, Any]
    rebuild: Callable[[], None] | None  # Prepares the recipe again.

    def restore(self) -> None:
        """See that the server has this very table, building it again if it was evicted."""
        if self._is_served():
            return
        gone = f"The data set {self.id} is no longer in the server's cache"
        remedy = "Prepare it again and make a new loader; `calibfeed pin` prevents eviction."
        if self.rebuild is None:
            raise NotFound(f"{gone}, and this loader does not have its recipe. {remedy}")
        try:
            self.rebuild()
        except CalibfeedError as error:
            raise type(error)(f"{gone}, and building it again failed: {error}") from error
        if not self._is_served():
            raise NotFound(f"{gone}, and its recipe did not give the same rows again. {remedy}")

    def _is_served(self) -> bool:
        try:
            found = self.connection.call("GetDataset", dataset_pb2.GetDatasetRequest(id=self.id))
        except NotFound:
            return False
        return bool(found.dataset.digest == self.digest)
