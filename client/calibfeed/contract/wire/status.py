"""Typed errors as gRPC statuses."""

from typing import Any

import grpc

from calibfeed.contract import errors

# Marks a verdict of the server's own, and names its class. A status without it comes from the
# transport or from a draining server.
ERROR_TRAILER = "calibfeed-error"
# Goes with an `Unavailable` verdict whose cause may soon pass, such as a restart of Valkey.
BRIEF_TRAILER = "calibfeed-brief"
# In an upload's headers: how many of the file's first bytes the server has already.
RECEIVED_HEADER = "calibfeed-received"

_CODES: dict[type[errors.CalibfeedError], grpc.StatusCode] = {
    errors.InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotEnoughData: grpc.StatusCode.OUT_OF_RANGE,
    errors.NotFound: grpc.StatusCode.NOT_FOUND,
    errors.LimitExceeded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.Unauthorized: grpc.StatusCode.UNAUTHENTICATED,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
}
_KINDS = {code: kind for kind, code in _CODES.items()}

# gRPC percent-encodes a status message, which can triple it, and refuses trailers above 8 KiB.
_MOST_BYTES = 2400


def to_status(error: errors.CalibfeedError) -> tuple[grpc.StatusCode, str, str]:
    """The code, the message and the trailer's value."""
    kind = errors.kind_of(error)
    text = str(error).encode(errors="backslashreplace")
    if len(text) > _MOST_BYTES:
        # The remedy comes last, so cut from the middle.
        text = text[: _MOST_BYTES // 2] + b" ... " + text[-_MOST_BYTES // 2 :]
    return _CODES.get(kind, grpc.StatusCode.INTERNAL), text.decode(errors="ignore"), kind.__name__


def verdict(error: grpc.RpcError) -> errors.CalibfeedError | None:
    """The error that the server raised, or None if the call ended some other way."""
    call: Any = error  # The blocking and the asyncio errors share these methods, but no class.
    for key, value in call.trailing_metadata() or ():
        if key == ERROR_TRAILER:
            kind = errors.BY_NAME.get(value) or _KINDS.get(call.code(), errors.CalibfeedError)
            return kind(call.details())
    return None


def is_brief(error: grpc.RpcError) -> bool:
    """Whether the server said that the cause of its verdict may soon pass."""
    call: Any = error
    return any(key == BRIEF_TRAILER for key, _ in call.trailing_metadata() or ())
