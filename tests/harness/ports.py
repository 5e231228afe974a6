"""Ports on loopback, none of which is given to two listeners in one test process.

The system hands out a freed port again. But a client remembers which addresses it has reached, and
the shared server remembers what it got from a URL, so a new listener on an old port would be taken
for the old one.
"""

import contextlib
import random
import socket
import sys
import weakref

_claimed = set()


def claim_port(port):
    """Notes that a listener has this port. Returns whether it is the first to have it."""
    first = port not in _claimed
    _claimed.add(port)
    return first


def bound_socket():
    """A socket on a new port that the system picked. It does not listen yet."""
    while True:
        bound = socket.socket()
        bound.bind(("127.0.0.1", 0))
        if claim_port(bound.getsockname()[1]):
            return bound
        bound.close()


def reserved_address(owner):
    """An address for a server in another process, which is kept for it while `owner` exists.

    So no other process takes the port before the server starts, or between two of its starts.
    Only Linux lets a server listen on a port that is held like this.
    """
    held = bound_socket()
    address = f"127.0.0.1:{held.getsockname()[1]}"
    if sys.platform == "linux":
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        weakref.finalize(owner, held.close)
    else:
        held.close()
    return address


def free_ports(count):
    """From below the ephemeral range, so that no connection takes one before its server does."""
    ports = []
    while len(ports) < count:
        port = random.SystemRandom().randrange(20_000, 32_000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            if claim_port(port):
                ports.append(port)
    return ports


@contextlib.contextmanager
def vacant_address():
    """A loopback port that is ours, and on which nothing listens."""
    with bound_socket() as reserved:
        yield f"127.0.0.1:{reserved.getsockname()[1]}"
