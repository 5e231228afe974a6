"""Which replica a process talks to, and the channel that its threads share."""

import atexit
import contextlib
import contextvars
import hashlib
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from calibfeed.contract.errors import InvalidRequest, Unavailable
from calibfeed.transport.addresses import Replica, look_up
from calibfeed.transport.embedded import EmbeddedServer
from calibfeed.transport.tls import Tls, credentials

LOOK_UP_SECONDS = 30.0
# Without an end, a rolling restart would leave every process on the replica that went first.
AVOIDED_SECONDS = 300.0

# The replica that this thread or task took its last stub from.
last_replica: contextvars.ContextVar[Replica] = contextvars.ContextVar("last_replica")

_OPTIONS = {
    # Pings find a dead peer while a build runs or a consumer pauses.
    "grpc.keepalive_time_ms": 20_000,
    "grpc.keepalive_timeout_ms": 20_000,
    "grpc.http2.ping_timeout_ms": 20_000,
    "grpc.http2.max_pings_without_data": 0,
    # A manifest that names very many files passes the default of 4 MiB.
    "grpc.max_receive_message_length": 256 * 1024**2,
    # Otherwise a new channel inherits the back-off of the one that failed.
    "grpc.use_local_subchannel_pool": 1,
}


@dataclass(frozen=True)
class Destination:
    """Named servers, or with no addresses the embedded one over `cache_dir`."""

    addresses: tuple[str, ...] = ()
    cache_dir: str = ""
    tls: Tls | None = None


@dataclass
class _Shared:
    channel: Any
    stub: Any
    users: int = 0


class Route:
    """Chooses the one replica where this process's uploads, builds and reads all go.

    Each process ranks the replicas in an order of its own (rendezvous hashing). So processes spread
    evenly, and a new replica draws its share of them at their next look-up.
    """

    def __init__(self, destination: Destination) -> None:
        self.reached = self.cross_checked = False
        self.replicas: list[Replica] = []
        self._destination = destination
        self._lock = threading.RLock()
        self._salt = os.urandom(16)
        self._next_look_up = 0.0
        self._failed_at: dict[Replica, float] = {}
        self._shared: dict[Replica, _Shared] = {}
        self._server: EmbeddedServer | None = None

    def start(self) -> EmbeddedServer:
        """Starts the embedded server unless it is running. Does not wait for it."""
        with self._lock:
            if self._server is not None and not self._server.alive:
                self._server.stop()
                self._server = None
            if self._server is None:
                if _process.exiting:
                    raise Unavailable("The embedded server has ended, since Python is exiting.")
                self._server = EmbeddedServer(self._destination.cache_dir)
            return self._server

    def choose(self) -> Replica:
        with self._lock:
            if not self._destination.addresses:
                server = self.start()
                server.wait_until_listening()
                self.replicas = [Replica(server.address)]
            elif time.monotonic() >= self._next_look_up:
                found = [one for name in self._destination.addresses for one in look_up(name)]
                self.replicas = list(dict.fromkeys(found))
                self._next_look_up = time.monotonic() + LOOK_UP_SECONDS
            if len(self.replicas) == 1:
                return self.replicas[0]
            self._failed_at = {one: self._failed_at.get(one, 0.0) for one in self.replicas}
            return min(self.replicas, key=self._rank)

    def avoid(self, replica: Replica) -> None:
        """Puts a replica that failed last in line."""
        with self._lock:
            self._failed_at[replica] = time.monotonic()
            self._next_look_up = 0.0
            self._retire(replica)

    def close_channels(self) -> None:
        """Closes each channel once its calls have ended. A later call opens a new one."""
        with self._lock:
            for replica in list(self._shared):
                self._retire(replica)

    @contextlib.contextmanager
    def stub(self, replica: Replica, connect_seconds: float) -> Iterator[Any]:
        with self._lock:
            if replica not in self._shared:
                import grpc  # Not before an embedded server has been started.

                from calibfeed.transport.stubs import stub_on

                self.close_channels()
                channel = self.open(grpc, replica, connect_seconds)
                self._shared[replica] = _Shared(channel, stub_on(channel))
            shared = self._shared[replica]
            shared.users += 1
        try:
            yield shared.stub
        finally:
            with self._lock:
                shared.users -= 1
                if not shared.users and self._shared.get(replica) is not shared:
                    shared.channel.close()

    def open(self, api: Any, replica: Replica, connect_seconds: float) -> Any:
        """A new channel of `api`, which is `grpc` or `grpc.aio`."""
        options = {
            **_OPTIONS,
            "grpc.default_authority": replica.authority,
            "grpc.enable_http_proxy": int(replica.proxied),
            # Despite its name, this bounds one attempt to connect.
            "grpc.min_reconnect_backoff_ms": int(1000 * connect_seconds),
        }
        with _process.using_grpc():
            if (tls := self._destination.tls) is None:
                return api.insecure_channel(replica.target, list(options.items()))
            named = [*options.items(), ("grpc.ssl_target_name_override", replica.host)]
            return api.secure_channel(replica.target, credentials(tls), named)

    def stop(self) -> None:
        if self._server is not None:
            self.close_channels()
            self._server.stop()

    def disown(self) -> None:
        if self._server is not None:
            self._server.disown()

    def _rank(self, replica: Replica) -> tuple[float, bytes]:
        score = hashlib.sha256(self._salt + os.fsencode(replica.target)).digest()
        failed_at = self._failed_at[replica]
        return (failed_at if time.monotonic() - failed_at < AVOIDED_SECONDS else 0.0), score

    def _retire(self, replica: Replica) -> None:
        shared = self._shared.pop(replica, None)
        if shared is not None and not shared.users:
            shared.channel.close()


class _Process:
    def __init__(self) -> None:
        self.routes: dict[Destination, Route] = {}
        self.used_grpc = False
        self.grpc_is_inherited = False
        self.exiting = False
        self._inherited: list[Route] = []

    @contextlib.contextmanager
    def using_grpc(self) -> Iterator[None]:
        """Notes that gRPC is in use, and at its start keeps it from printing servers' goodbyes."""
        first, self.used_grpc = not self.used_grpc, True
        quieten = first and "GRPC_VERBOSITY" not in os.environ
        if quieten:
            os.environ["GRPC_VERBOSITY"] = "ERROR"
        try:
            yield
        finally:
            if quieten:
                os.environ.pop("GRPC_VERBOSITY", None)

    def exit(self) -> None:
        self.exiting = True
        for route in list(self.routes.values()):
            route.stop()

    def forked(self) -> None:
        for route in self.routes.values():
            route.disown()
        # Kept from the garbage collector, which would close the parent's channels.
        self._inherited.extend(self.routes.values())
        self.routes = {}
        self.grpc_is_inherited = self.used_grpc


_process = _Process()
atexit.register(_process.exit)
os.register_at_fork(after_in_child=_process.forked)


def route_to(destination: Destination) -> Route:
    if _process.grpc_is_inherited:
        raise InvalidRequest(
            "This process was forked from one that had used calibfeed, and gRPC does not survive a "
            "fork. Start it with the 'spawn' or 'forkserver' method (for a DataLoader: "
            "multiprocessing_context='spawn', or num_workers=0), or fork before the first call."
        )
    routes = _process.routes
    return routes.get(destination) or routes.setdefault(destination, Route(destination))


def close_channels(destination: Destination) -> None:
    if route := _process.routes.get(destination):
        route.close_channels()
