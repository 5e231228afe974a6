"""Who may call: bearer tokens, TLS and client certificates."""

import hmac
import ipaddress
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import grpc

from calibfeed.contract.errors import InvalidRequest, Unauthorized
from calibfeed_server.runtime.settings import Settings

Handler = TypeVar("Handler", bound=Callable[..., Any])


class Forbidden(Unauthorized):
    """The token is good, but not for this call."""


def admin_only(handler: Handler) -> Handler:
    handler.admin_only = True  # type: ignore[attr-defined]
    return handler


def authorize(settings: Settings, metadata: Any, handler: Callable[..., Any]) -> None:
    header, accepted = _header(metadata), (settings.auth_token, settings.admin_token)
    if settings.auth_token is not None and not any(_has_token(header, each) for each in accepted):
        problem = "does not accept this token" if header else "needs a token"
        raise Unauthorized(f"The server {problem}. Pass auth_token= or set CALIBFEED_AUTH_TOKEN.")
    if hasattr(handler, "admin_only"):
        require_admin(settings, metadata, "do this")


def require_admin(settings: Settings, metadata: Any, action: str) -> None:
    """Raises unless the call bears the admin token, or the server has none."""
    if settings.admin_token is not None and not _has_token(_header(metadata), settings.admin_token):
        raise Forbidden(f"Only the server's admin token may {action}. Pass it as the auth token.")


def _header(metadata: Any) -> str:
    return next((value for key, value in metadata or () if key == "authorization"), "")


def _has_token(header: str, token: str | None) -> bool:
    scheme, _, given = header.partition(" ")
    if token is None or scheme.lower() != "bearer":
        return False
    return hmac.compare_digest(given.encode(errors="replace"), token.encode())


def refuse_unguarded_address(settings: Settings) -> None:
    guarded = settings.auth_token or settings.tls_client_ca
    if not (guarded or settings.insecure or _is_local(settings.listen)):
        raise InvalidRequest(
            f"Anyone who can reach {settings.listen} could use this server. Set --auth-token "
            "(CALIBFEED_AUTH_TOKEN) or --tls-client-ca, or pass --insecure."
        )


def _is_local(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or address.startswith("unix:")


def credentials(settings: Settings) -> grpc.ServerCredentials | None:
    """The server's TLS credentials, or None if it does not use TLS."""
    if not (settings.tls_cert or settings.tls_key or settings.tls_client_ca):
        return None
    if not (settings.tls_cert and settings.tls_key):
        raise InvalidRequest("TLS needs both --tls-cert and --tls-key.")
    _check_pem(settings.tls_cert, settings.tls_key, settings.tls_client_ca)
    return grpc.ssl_server_credentials(
        [(settings.tls_key.read_bytes(), settings.tls_cert.read_bytes())],
        root_certificates=settings.tls_client_ca.read_bytes() if settings.tls_client_ca else None,
        require_client_auth=settings.tls_client_ca is not None,
    )


def _check_pem(cert: Path, key: Path, client_ca: Path | None) -> None:
    """Refuses unusable TLS files, of which gRPC would say only that it cannot bind the port."""
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert, key, password="")
        if client_ca:
            context.load_verify_locations(client_ca)
    except OSError as error:
        raise InvalidRequest(
            f"The TLS files cannot be used ({error}). --tls-cert, --tls-key and --tls-client-ca "
            "must be PEM files, and the key the certificate's own, without a password."
        ) from None
