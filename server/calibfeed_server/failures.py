"""Any exception as the typed error that a caller gets."""

import errno
import logging

from calibfeed.errors import CalibfeedError, Unavailable

log = logging.getLogger(__name__)


def typed(error: Exception) -> CalibfeedError:
    """An exception that nobody foresaw is logged; its text may hold anything, so it stays there."""
    if isinstance(error, CalibfeedError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return Unavailable(
            "The server's disk is full. Free some space, run `calibfeed gc` or lower "
            "--cache-size, then try again."
        )
    log.error("Internal error", exc_info=error)
    return CalibfeedError(
        f"The server failed with an internal {type(error).__name__}. Its log has the details."
    )
