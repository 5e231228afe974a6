"""Wires the parts together, listens, and drains on SIGTERM."""

import asyncio
import contextlib
import logging
import os
import resource
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from calibfeed.contract.errors import InvalidRequest
from calibfeed_server.builds.leases import FileLeases, Leases, ValkeyLeases
from calibfeed_server.builds.preparer import Preparer
from calibfeed_server.rpc import auth
from calibfeed_server.rpc.datasets import DatasetRpcs
from calibfeed_server.rpc.delivery import DeliveryRpcs
from calibfeed_server.rpc.imports import ImportRpcs
from calibfeed_server.rpc.inspection import InspectionRpcs
from calibfeed_server.rpc.limits import OpenCalls
from calibfeed_server.rpc.names import NameRpcs
from calibfeed_server.rpc.presets import PresetRpcs
from calibfeed_server.rpc.prompts import PromptRpcs
from calibfeed_server.rpc.routes import SERVICE, route
from calibfeed_server.rpc.uploads import UploadRpcs
from calibfeed_server.rpc.writing import WritingRpcs
from calibfeed_server.runtime import allocator, background, logs, metrics
from calibfeed_server.runtime.settings import MIB, Settings
from calibfeed_server.serving.ledger.claims import Ledger
from calibfeed_server.serving.ledger.sqlite_ledger import LEDGER_FILE, SqliteLedger
from calibfeed_server.serving.ledger.valkey_ledger import ValkeyLedger
from calibfeed_server.store.live.shelves import BucketShelf, FolderShelf, Shelf
from calibfeed_server.store.live.tables import LiveTables
from calibfeed_server.store.live.wakeups import PipeWakeups, ValkeyWakeups, Wakeups
from calibfeed_server.store.local.cache import Cache
from calibfeed_server.store.replicated import valkey_link
from calibfeed_server.store.replicated.replica import ReplicaCache

log = logging.getLogger(__name__)

_TIDY_SECONDS = 60.0
_LOOK_SECONDS = 0.25

_OPTIONS = [
    # Otherwise a second server on the port would silently take half of the connections.
    ("grpc.so_reuseport", 0),
    # A recipe lists every file of a folder.
    ("grpc.max_receive_message_length", 32 * MIB),
    # A consumer may pause for an hour. Pings keep its connection open, and find a dead one.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 4_000),
    ("grpc.http2.max_ping_strikes", 0),
    # All ranks of a job call at once. Beyond about a thousand, gRPC would cancel some at random.
    ("grpc.server.max_pending_requests", 1 << 20),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 20),
]


async def serve(settings: Settings) -> None:
    """Run until a signal, or until an embedded server's parent ends."""
    auth.refuse_unguarded_address(settings)
    _allow_many_connections()
    # With asyncio's few threads, a cache hit could wait behind the hashing of large tables.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(64))
    async with contextlib.AsyncExitStack() as stack:
        cache = ReplicaCache(settings) if settings.store else Cache(settings)
        cache.make_private()
        ledger, leases, wakeups = await _shared_state(settings, cache)
        stack.push_async_callback(ledger.close)
        stack.callback(wakeups.close)
        live = LiveTables(cache, _shelf(cache), wakeups)
        preparer = Preparer(settings, cache, leases)
        stack.push_async_callback(preparer.close)
        streams = OpenCalls(settings, "max_streams", "open streams")
        metrics.STREAMS.set_function(lambda: streams.count)
        inspection = InspectionRpcs(settings, cache, live, streams)
        stack.callback(inspection.close)
        parts = [
            UploadRpcs(settings, cache),
            DatasetRpcs(settings, cache, live, preparer),
            NameRpcs(settings, cache),
            ImportRpcs(settings, cache),
            WritingRpcs(settings, preparer, live),
            PresetRpcs(settings),
            PromptRpcs(settings, preparer, streams),
            DeliveryRpcs(settings, cache, live, ledger, streams),
            inspection,
        ]
        server = grpc.aio.server(handlers=[route(settings, parts)], options=_OPTIONS)
        status = await _add_standard_services(server)
        address = _bind(server, settings)
        if settings.embedded:
            stack.callback(_remove_socket, Path(address.removeprefix("unix:")))
        _serve_metrics(settings)
        stop = _stop_signal(settings)
        await server.start()
        print(f"listening on {address}", flush=True)
        logs.event("started", address=address, cache_dir=settings.cache_dir)
        tidying = background.repeat("tidy the cache", cache.tidy, _TIDY_SECONDS, at_once=True)
        stack.callback(tidying.cancel)
        stack.callback(background.repeat("forget live tables", live.tidy, _TIDY_SECONDS).cancel)
        trim = allocator.Trimmer().look
        stack.callback(background.repeat("give back memory", trim, _LOOK_SECONDS).cancel)

        grace = await stop
        logs.event("draining", seconds=grace)
        await status.enter_graceful_shutdown()
        live.drain()
        await server.stop(grace)
    logs.event("stopped")


async def _shared_state(settings: Settings, cache: Cache) -> tuple[Ledger, Leases, Wakeups]:
    """What this server agrees on with others: through Valkey, or else through the cache folder."""
    if settings.ledger:
        client = valkey_link.connect(settings.ledger, settings.ledger_password)
        await valkey_link.refuse_cluster(client)
        leases = ValkeyLeases(client, settings.lease_seconds)
        return ValkeyLedger(client, settings), leases, ValkeyWakeups(client)
    if settings.store:
        log.warning("Without --ledger, replicas may repeat builds and cannot share dynamic jobs.")
    ledger = SqliteLedger(cache.root / LEDGER_FILE, settings)
    return ledger, FileLeases(cache.locks, settings.frozen_seconds), PipeWakeups(cache.locks)


def _shelf(cache: Cache) -> Shelf:
    if isinstance(cache, ReplicaCache):
        return BucketShelf(cache.store)
    return FolderShelf(cache.root)


async def _add_standard_services(server: grpc.aio.Server) -> health.aio.HealthServicer:
    status = health.aio.HealthServicer()
    await status.set(SERVICE.full_name, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    names = [SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)
    return status


def _bind(server: grpc.aio.Server, settings: Settings) -> str:
    """Opens the port or socket. Returns its address, with the port that was picked."""
    listen, credentials = settings.listen, auth.credentials(settings)
    if listen.startswith("unix:") and _socket_is_live(listen.removeprefix("unix:")):
        raise InvalidRequest(f"Cannot listen on {listen}: another server is there.")
    try:
        if credentials:
            port = server.add_secure_port(listen, credentials)
        else:
            port = server.add_insecure_port(listen)
    except RuntimeError:
        raise InvalidRequest(
            f"Cannot listen on {listen}. Another server may be there, or the address is not this "
            "machine's. Pass another with --listen; port 0 picks a free one."
        ) from None
    return listen if listen.startswith("unix:") else f"{listen.rpartition(':')[0]}:{port}"


def _socket_is_live(path: str) -> bool:
    """Whether a server listens on this socket file, which gRPC would replace without asking."""
    with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(OSError):
        probe.connect(path)
        return True
    return False


def _remove_socket(path: Path) -> None:
    """Removes the server's socket and its folder, because a parent that was killed cannot."""
    with contextlib.suppress(OSError):
        path.unlink(missing_ok=True)
        path.parent.rmdir()


def _serve_metrics(settings: Settings) -> None:
    if settings.metrics_listen:
        from prometheus_client import start_http_server

        host, _, port = settings.metrics_listen.rpartition(":")
        http, _ = start_http_server(int(port), host.strip("[]"))
        logs.event("metrics_started", address=f"{host}:{http.server_port}")


def _stop_signal(settings: Settings) -> "asyncio.Future[float]":
    """A future that is set when the server must stop, to the seconds that calls may still take."""
    loop = asyncio.get_running_loop()
    stop: asyncio.Future[float] = loop.create_future()

    def request(grace: float) -> None:
        if not stop.done():
            stop.set_result(grace)

    def watch_parent() -> None:
        with background.logging_failure("watch the parent process"):
            while os.read(sys.stdin.fileno(), 4096):
                pass
        with contextlib.suppress(RuntimeError):  # The loop has ended already.
            loop.call_soon_threadsafe(request, 0.0)

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, request, settings.drain_seconds)
    if settings.embedded:
        threading.Thread(target=watch_parent, daemon=True).start()
    return stop


def _allow_many_connections() -> None:
    """Raises the limit on open files, since each rank takes one and the usual limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
