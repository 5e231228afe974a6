"""Any exception as the typed error that a caller gets."""

import errno
import importlib.util
import logging
import os
import traceback
from typing import Any

from calibfeed.contract.errors import (
    CalibfeedError,
    InvalidRequest,
    NotEnoughData,
    NotFound,
    Unavailable,
    kind_of,
)

log = logging.getLogger(__name__)


class BriefOutage(Unavailable):
    """A service that the server needs is away, as during a restart. Callers may wait for it."""


def require(module: str, extra: str, purpose: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise InvalidRequest(
            f"{purpose} needs the package {module} on the server. Install calibfeed's [{extra}] "
            f'extra there: pip install ".[server,{extra}]" in a checkout.'
        )


def typed(error: Exception) -> CalibfeedError:
    """The caller's error. An unforeseen one's text may quote a record, so only `debug` logs it."""
    if isinstance(error, CalibfeedError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return Unavailable(
            "The server's disk is full. Free some space, run `calibfeed gc` or lower "
            "--cache-size, then try again."
        )
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        log.error("The server's account may not use %r: %s", error.filename, error.strerror)
        what = repr(os.path.basename(str(error.filename))) if error.filename else "a file"
        return Unavailable(
            f"The server may not use {what}: {os.strerror(error.errno)}. Its account must be able "
            "to write to --cache-dir and to read --data-root. Its log has the whole path."
        )
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error("Internal %s. Traceback:\n%s", type(error).__name__, frames)
    log.debug("The internal error in full", exc_info=error)
    return CalibfeedError(
        f"The server failed with an internal {type(error).__name__}. Its log has the details."
    )


def for_log(failure: CalibfeedError) -> dict[str, Any]:
    """The log's fields for a failure. A reason that may quote a record goes only to its caller."""
    fields = {"error": kind_of(failure).__name__}
    may_quote = isinstance(failure, (InvalidRequest, NotEnoughData, NotFound))
    return fields if may_quote else fields | {"reason": str(failure)}
