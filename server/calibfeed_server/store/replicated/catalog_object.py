"""The names and tags that replicas share, in an object that is replaced by conditional writes."""

import threading

import tenacity

from calibfeed.contract.errors import Unavailable
from calibfeed_server.store.catalog import CATALOG_FILE, Catalog, Change, decode
from calibfeed_server.store.replicated.object_store import ObjectStore

_TRYING_SECONDS = 30.0


class _Overtaken(Unavailable):
    """Another replica has written the object since this one read it."""


class StoredCatalog:
    def __init__(self, store: ObjectStore) -> None:
        self._store = store
        self._writing = threading.Lock()  # So that only replicas race, and not all their callers.

    def read(self) -> Catalog:
        return self._read()[0]

    def _read(self) -> tuple[Catalog, str | None]:
        bucket = self._store.bucket
        data, etag = bucket.read_with_etag(CATALOG_FILE)
        return decode(data, f"{bucket.url}/{CATALOG_FILE}"), etag

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(_Overtaken),
        wait=tenacity.wait_random_exponential(0.02, 1),
        stop=tenacity.stop_after_delay(_TRYING_SECONDS),
        reraise=True,
    )
    def update(self, change: Change) -> tuple[Catalog, Catalog]:
        with self._writing:
            before, etag = self._read()
            after = change(before)
            if after == before or self._store.bucket.write_if(CATALOG_FILE, after.encode(), etag):
                return before, after
        raise _Overtaken("Other replicas keep changing the names of tables. Try again.")
