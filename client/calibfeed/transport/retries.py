"""Whether to try a failed call again, and when."""

import logging
import random
import re
import time

import grpc

from calibfeed.contract.errors import CalibfeedError, LimitExceeded, Unauthorized, Unavailable
from calibfeed.contract.wire.status import is_brief, verdict
from calibfeed.transport.routes import Destination, last_replica, route_to

log = logging.getLogger("calibfeed")

# A server that was never reached is most often a wrong address. One that was is being restarted.
FIRST_CONTACT_SECONDS = 10.0
RECOVERY_SECONDS = 120.0

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 2.0
_HANDSHAKE = re.compile(
    r"CERTIFICATE_VERIFY_FAILED|WRONG_VERSION_NUMBER|_ALERT_|verification (check )?failed"
    r"|not in peer certificate|Failed to create secure client channel",
    re.IGNORECASE,
)
_HUNG_UP = re.compile("closed|reset|handshake|pipe", re.IGNORECASE)
# Statuses of gRPC's own, or of a proxy's, that another attempt would only repeat.
_FINAL: dict[grpc.StatusCode, tuple[type[CalibfeedError], str]] = {
    grpc.StatusCode.UNAUTHENTICATED: (Unauthorized, "Check auth_token= (CALIBFEED_AUTH_TOKEN)."),
    grpc.StatusCode.PERMISSION_DENIED: (Unauthorized, "Check auth_token= (CALIBFEED_AUTH_TOKEN)."),
    grpc.StatusCode.RESOURCE_EXHAUSTED: (LimitExceeded, "Send fewer files or smaller options."),
    grpc.StatusCode.UNIMPLEMENTED: (
        CalibfeedError,
        "It is not a calibfeed server, or is older than this client: check the address, or "
        "upgrade it.",
    ),
}


class Retrier:
    """Follows one call or stream through its attempts."""

    def __init__(self, destination: Destination, timeout: float | None) -> None:
        self._destination = destination
        self._route = route_to(destination)
        self._timeout = timeout
        self._failures = 0
        self._moves = 0
        self._told = False
        self._since = time.monotonic()

    def succeeded(self) -> None:
        self._route.reached = True
        self._failures = 0

    def failed(self, error: grpc.RpcError, *, patient: bool = False) -> float:
        """The seconds to sleep before the next attempt. Raises if there is to be none.

        A `patient` call also waits for a service that the server needs, as it does for the server.
        """
        # This replica may be the only one that has lost its store or its ledger.
        if isinstance(verdict(error), Unavailable) and self._moves + 1 < len(self._route.replicas):
            self._moves += 1
            self._move_on()
            return 0.0
        if patient and is_brief(error):
            self._route.reached = True
        else:
            self._raise_if_final(error)
        self._move_on()
        if self._route.reached and not self._failures:
            # The clock must not have run during a build or a consumer's pause.
            self._since = time.monotonic()
        self._failures += 1
        rounds, untried = divmod(self._failures, max(1, len(self._route.replicas)))
        if not rounds:
            return 0.0
        left = self._time_left(error)
        pause = min(_FIRST_PAUSE * 2 ** min(rounds - 1, 10), _LONGEST_PAUSE)
        # Jitter keeps the ranks of a job from returning all at once.
        return 0.0 if untried else min(left, pause * random.SystemRandom().uniform(0.5, 1))

    def cross_check(self) -> bool:
        """Sends the next call to another replica, once in a process. Returns whether it did."""
        if self._route.cross_checked or len(self._route.replicas) < 2:
            return False
        self._route.cross_checked = True
        self._move_on()
        return True

    def _move_on(self) -> None:
        if replica := last_replica.get(None):
            self._route.avoid(replica)

    @property
    def _where(self) -> str:
        named = ",".join(self._destination.addresses)
        return f"the calibfeed server at {named}" if named else "the embedded calibfeed server"

    def _raise_if_final(self, error: grpc.RpcError) -> None:
        if refusal := verdict(error):
            self._route.reached = True
            raise refusal from None
        if error.code() in _FINAL:
            kind, remedy = _FINAL[error.code()]
            raise kind(f"A call to {self._where} failed: {error.details()}. {remedy}") from None

    def _time_left(self, error: grpc.RpcError) -> float:
        reached, cause = self._route.reached, error.details() or error.code().name
        if not reached and _HANDSHAKE.search(cause):
            raise Unauthorized(
                f"The TLS handshake with {self._where} failed. Check that it uses TLS, that tls= "
                "(CALIBFEED_TLS_CA) names the CA that signed its certificate, that the certificate "
                f"bears the host's name, and any client certificate. gRPC said: {cause}"
            ) from None
        allowed = self._timeout
        if allowed is None:
            allowed = RECOVERY_SECONDS if reached else FIRST_CONTACT_SECONDS
        left = self._since + allowed - time.monotonic()
        if left <= 0 and is_brief(error):
            raise Unavailable(f"{cause} Gave up after {allowed:g} s (timeout=).") from None
        if left <= 0:
            raise Unavailable(
                f"{'Lost' if reached else 'Could not reach'} {self._where}, and gave up after "
                f"{allowed:g} s. {self._advice(cause)} gRPC said: {cause}"
            ) from None
        # One broken connection is routine: a replica drains, or the embedded server is restarted.
        if not self._told and (not reached or self._failures > 2 * len(self._route.replicas)):
            self._told = True
            log.warning("Waiting up to %g s for %s.", allowed, self._where)
        return left

    def _advice(self, cause: str) -> str:
        usual = (
            "Check the address and that `calibfeed serve` runs there, or wait longer with "
            "timeout= (CALIBFEED_TIMEOUT)."
        )
        if not (_HUNG_UP.search(cause) or _HANDSHAKE.search(cause)):
            return usual
        if self._route.reached:
            # A server that ends hangs up too, and so does a proxy with no server behind it.
            return f"{usual} If its TLS settings have changed, tls= (CALIBFEED_TLS_CA) must match."
        if self._destination.tls is None:
            return "It hung up at once: if it uses TLS, pass tls= (CALIBFEED_TLS_CA)."
        return (
            "It hung up in the TLS handshake: it may not use TLS, or may want a client "
            "certificate (tls=Tls(ca, cert=..., key=...))."
        )
