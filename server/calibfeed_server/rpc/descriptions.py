"""A table's entry as the message that describes it to a caller."""

import json

from calibfeed.v1 import dataset_pb2 as pb
from calibfeed_server.store import manifest as manifests
from calibfeed_server.store.catalog import Catalog
from calibfeed_server.store.local.tables import Entry


def dataset_message(entry: Entry, catalog: Catalog) -> pb.Dataset:
    """Encodes a table's entry. A manifest may list very many files, so call it in a thread."""
    message = without_manifest(entry, catalog)
    message.manifest_json = json.dumps(entry.manifest)
    return message


def without_manifest(entry: Entry, catalog: Catalog) -> pb.Dataset:
    """Encodes all of a table's entry but its manifest."""
    return pb.Dataset(
        id=entry.id,
        digest=manifests.table_digest(entry.manifest),
        num_rows=entry.manifest["num_rows"],
        size_bytes=manifests.size(entry.manifest),
        last_used=entry.last_used,
        pinned=entry.pinned,
        permanent=entry.permanent,
        names=catalog.named.get(entry.id),
        tags=catalog.tags.get(entry.id),
    )
