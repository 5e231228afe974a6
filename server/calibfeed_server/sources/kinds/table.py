"""The source kinds, by the scheme of their addresses. The caller's own files have none."""

from calibfeed_server.sources.kinds import (
    callers_files,
    data_root,
    downloads,
    hub,
    modelscope,
    prepared_tables,
    s3,
)
from calibfeed_server.sources.kinds.base import Resolver

KINDS: dict[str | None, Resolver] = {
    None: callers_files.resolve,
    "https": downloads.resolve,
    "http": downloads.resolve,
    "hf": hub.resolve,
    "ms": modelscope.resolve,
    "s3": s3.resolve,
    "data": data_root.resolve,
    "table": prepared_tables.resolve,
}
