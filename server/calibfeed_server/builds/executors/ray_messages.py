"""What passes between a build's process and its Ray driver. It needs the standard library only."""

import struct

# To the driver: a chunk's ticket, then its request. The ticket alone asks for the answer, which
# stays on the cluster until then.
TICKET = struct.Struct("<Q")
# From the driver: the ticket, one of the outcomes below and the cluster's cores, then the rest.
REPLY = struct.Struct("<QBI")

READY = 0  # The driver has connected.
ANSWERED = 1  # The rest is the chunk's answer.
FAILED = 2  # The rest is an error's class and message, as JSON.
LOST = 3  # Ray has given up on the chunk.
