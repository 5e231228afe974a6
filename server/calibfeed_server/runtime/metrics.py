"""Prometheus metrics. `--metrics-listen` serves them."""

from prometheus_client import Counter, Gauge, Histogram

HITS = Counter("calibfeed_cache_hits", "Prepare calls answered from the cache.")
MISSES = Counter("calibfeed_cache_misses", "Prepare calls that waited for a build here.")
BUILDS = Counter("calibfeed_builds", "Builds that ended, by outcome.", ["outcome"])
BUILD_SECONDS = Histogram(
    "calibfeed_build_seconds",
    "Time from a build's start to its publishing.",
    buckets=(0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3600),
)
QUEUED_BUILDS = Gauge("calibfeed_queued_builds", "Builds that wait for a worker.")
CACHE_BYTES = Gauge("calibfeed_cache_bytes", "Tables and uploads on disk, when last counted.")
EVICTIONS = Counter("calibfeed_evictions", "Things removed to make room.", ["kind"])
DAMAGED = Counter("calibfeed_damaged_tables", "Tables that failed their check.")
RECEIVED_BYTES = Counter("calibfeed_received_bytes", "Bytes of uploads.")
SENT_BYTES = Counter("calibfeed_sent_bytes", "Bytes of batches.")
STREAMS = Gauge("calibfeed_streams", "Fetch and ReadRows streams that are open.")
PUT_ROWS = Counter("calibfeed_put_rows", "Rows added to live tables.")
CLAIMS = Counter("calibfeed_claims", "Batches claimed in dynamic layouts.")
CALLS = Counter("calibfeed_calls", "Calls that ended, by status.", ["method", "code"])
LATENCY = Histogram(
    "calibfeed_first_response_seconds",
    "Time from a call's arrival to its first response.",
    ["method"],
    buckets=(0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30),
)
