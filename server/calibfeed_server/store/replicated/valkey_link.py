"""The connection to Valkey that the ledger and the build leases share."""

import asyncio
import contextlib
import logging
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from calibfeed.contract.errors import InvalidRequest, Unavailable
from calibfeed_server.runtime.failures import BriefOutage, require

if TYPE_CHECKING:
    from valkey.asyncio import Valkey

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 3.0
_REFUSAL_SECONDS = 0.3
_CONNECTIONS = 64

_CLUSTER_ERROR = re.compile("CROSSSLOT|CLUSTERDOWN|^MOVED|in cluster mode")
_NO_CLUSTER = (
    "--ledger names a Valkey Cluster, which cannot hold the ledger: a claim changes two keys at "
    "once, and a cluster keeps them on different nodes. Use one primary, with cluster mode off."
)
_PROTECTED = (
    "Valkey is in protected mode, in which it refuses other hosts. Give it a password "
    "(--requirepass), and pass that as --ledger-password."
)


def connect(url: str, password: str | None = None) -> "Valkey":
    """Connects on first use, so a server starts and serves its tables while Valkey is down."""
    require("valkey", "cluster", "--ledger")
    from valkey.asyncio import BlockingConnectionPool, SSLConnection, Valkey
    from valkey.asyncio.retry import Retry
    from valkey.backoff import NoBackoff
    from valkey.exceptions import ConnectionError, ResponseError

    try:
        pool = BlockingConnectionPool.from_url(
            url,
            password=password,  # One in the URL wins.
            max_connections=_CONNECTIONS,
            timeout=2 * _TIMEOUT_SECONDS,
            socket_timeout=_TIMEOUT_SECONDS,
            socket_connect_timeout=_TIMEOUT_SECONDS,
            decode_responses=True,
            valkey_connect_func=_greet,
            # A pooled connection may be broken by a restart, or lead to a primary that has become
            # a read-only replica. So a failed command is repeated once, on a new connection.
            retry=Retry(NoBackoff(), 1, (ConnectionError, ResponseError)),
            retry_on_error=[ConnectionError, ResponseError],
        )
    except ValueError:
        # The library's message may quote the password.
        raise InvalidRequest("--ledger must be redis://[:PASSWORD@]HOST:PORT[/DB].") from None
    if issubclass(pool.connection_class, SSLConnection):
        # By default the library accepts any host's certificate from a trusted authority.
        options = pool.connection_kwargs
        options.setdefault("ssl_check_hostname", options.get("ssl_cert_reqs") != "none")
    return Valkey.from_pool(pool)


async def _greet(connection: Any) -> None:
    """Sets up a new connection, and finds out why if Valkey hangs up on it."""
    from valkey.exceptions import AuthenticationError, ConnectionError, ResponseError

    try:
        await connection.on_connect()
    except (ConnectionError, ResponseError):
        if (reason := await _unasked_refusal(connection)).startswith("DENIED"):
            raise AuthenticationError(_PROTECTED) from None
        if reason:
            raise ConnectionError(f"Valkey says: {reason:.200}.") from None
        raise


async def _unasked_refusal(connection: Any) -> str:
    """What Valkey says to a caller that it turns away. One who writes first may never see it."""
    if not hasattr(connection, "host"):
        return ""
    tls = connection.ssl_context.get() if hasattr(connection, "ssl_context") else None
    with contextlib.suppress(OSError, asyncio.TimeoutError):
        opening = asyncio.open_connection(connection.host, connection.port, ssl=tls)
        reader, writer = await asyncio.wait_for(opening, _REFUSAL_SECONDS)
        with contextlib.closing(writer):
            line = await asyncio.wait_for(reader.readline(), _REFUSAL_SECONDS)
        return line.decode(errors="replace").strip("-\r\n")
    return ""


async def refuse_cluster(client: "Valkey") -> None:
    """Raises InvalidRequest for a cluster. If Valkey cannot be asked, this only warns."""
    try:
        with reaching():
            await client.register_script("return 1")(["calibfeed:jobs", "calibfeed:job:"])
    except Unavailable as error:
        log.warning("%s", error)


@contextlib.contextmanager
def reaching() -> Iterator[None]:
    """Turns the errors of Valkey's client into typed ones."""
    from valkey.exceptions import AuthenticationError, ConnectionError, TimeoutError, ValkeyError

    try:
        yield
    except ValkeyError as error:
        if _CLUSTER_ERROR.search(str(error)):
            raise InvalidRequest(_NO_CLUSTER) from None
        away = isinstance(error, (ConnectionError, TimeoutError))
        kind = BriefOutage if away and not isinstance(error, AuthenticationError) else Unavailable
        raise kind(
            f"The server cannot use its --ledger: {error} Builds and dynamic layouts need it; "
            "static layouts of cached tables still work."
        ) from None
