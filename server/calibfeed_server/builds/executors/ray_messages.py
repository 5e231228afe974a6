"""What passes between a build's process and its Ray driver."""

import json
import struct

from calibfeed.contract import errors

# A source's number, and the fields of a `PortionName`.
PortionKey = tuple[int, int, int, int, int | None, int]

# To the driver: a chunk's ticket, then a pickle of its request and its portions' keys. The ticket
# alone asks for the answer, which stays on the cluster until then.
TICKET = struct.Struct("<Q")
# From the driver: the ticket, one of the outcomes below and the cluster's cores, then the rest.
REPLY = struct.Struct("<QBI")

READY = 0  # The driver has connected.
ANSWERED = 1  # The rest is the chunk's answer.
FAILED = 2  # The rest is an error's class and message, as JSON.
LOST = 3  # Ray has given up on the chunk.


def error_of(data: bytes | memoryview) -> errors.CalibfeedError:
    """The error that comes with the outcome `FAILED`."""
    kind, text = json.loads(bytes(data))
    return errors.BY_NAME[kind](text)
