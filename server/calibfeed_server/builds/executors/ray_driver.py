"""A process that is one build's Ray driver: chunks come in on standard input, and answers go back.

It is a process of its own because Ray starts threads and may end a driver that loses its cluster,
and because its end makes Ray stop the build's tasks. The first message is the cluster's address,
the versions that its workers must have, and what they make their mapper from.
"""

import functools
import io
import json
import logging
import os
import pickle
import queue
import threading
import time
from importlib import metadata
from typing import Any

import tenacity

from calibfeed_server.builds import frames
from calibfeed_server.builds.executors.ray_messages import (
    ANSWERED,
    FAILED,
    LOST,
    READY,
    REPLY,
    TICKET,
)

# A chunk that has ended so many workers is left to the server, whose limits then judge it.
_RETRIES = 8
_COUNT_CORES_SECONDS = 5.0

_versions_here: dict[str, str] = {}


def _failure(kind: str, message: str) -> tuple[int, bytes]:
    return FAILED, json.dumps([kind, message]).encode()


def map_chunk(versions: dict[str, str], setup: list[Any], request: bytes) -> tuple[int, bytes]:
    """The Ray task. Ray sends its code along, so it also runs where calibfeed is missing or old."""
    for name, wanted in versions.items():
        if name not in _versions_here:
            found = [each.version for each in metadata.distributions(name=name)]
            _versions_here[name] = f"{name} {found[0]}" if found else f"no {name}"
        if _versions_here[name] != f"{name} {wanted}":
            return _failure(
                "InvalidRequest",
                f"A Ray worker has {_versions_here[name]}, and the server has {name} {wanted}. "
                "Install the server's versions on every node, or leave out --ray-address.",
            )
    try:
        from calibfeed_server.builds.executors.ray_worker import reply
    except ImportError as error:
        return _failure(
            "InvalidRequest",
            f"A Ray worker cannot run this version of calibfeed: {error}. Install the server's "
            "version on every node, with the same extras.",
        )
    return reply(setup[0], request)


def _outcome(future: Any) -> tuple[int, bytes]:
    from ray import exceptions as ray_errors

    try:
        outcome, data = future.result()
    except (ray_errors.WorkerCrashedError, ray_errors.OutOfMemoryError, ray_errors.ObjectLostError):
        return LOST, b""
    except Exception as error:  # Ray's client raises those of gRPC too.
        return _lost_cluster(error)
    return outcome, data


def _lost_cluster(error: BaseException) -> tuple[int, bytes]:
    return _failure(
        "Unavailable",
        f"The Ray cluster failed during the build: {_gist(error)}. Call again to go on from the "
        "build's checkpoint.",
    )


def _gist(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.400}".rstrip(".")


# Now and then the Ray Client proxy fails to start the process for a connection.
@tenacity.retry(
    retry=tenacity.retry_if_exception_type(ConnectionAbortedError),
    stop=tenacity.stop_after_attempt(2),
    reraise=True,
)
def _connect(address: str) -> None:
    import ray

    ray.shutdown()
    ray.init(address, namespace="calibfeed", log_to_driver=False, logging_level=logging.ERROR)


def main() -> None:
    stream = io.FileIO(os.dup(0), "r+")
    address, versions, setup = pickle.loads(frames.receive(stream))
    requests: queue.SimpleQueue[bytearray] = queue.SimpleQueue()
    replies: queue.SimpleQueue[tuple[int, int, bytes]] = queue.SimpleQueue()

    def read() -> None:
        try:
            while True:
                requests.put(frames.receive(stream))
        finally:
            os._exit(0)  # The build has ended, perhaps while this was still connecting.

    threading.Thread(target=read, daemon=True).start()
    import ray

    try:
        _connect(address)
        # Inside a list, the set-up is fetched only by a worker that asks for it.
        shared = [ray.put(setup)]
    except Exception as error:  # Ray raises many kinds.
        outcome, data = _failure(
            "Unavailable",
            f"The Ray cluster at {address} cannot be used: {_gist(error)}. Check --ray-address, "
            "and that the cluster has the server's versions of Python and Ray.",
        )
        frames.send(stream, REPLY.pack(0, outcome, 0), data)
        os._exit(1)
    task = ray.remote(num_cpus=1, max_retries=_RETRIES)(map_chunk)

    def done(ticket: int, reference: Any, future: Any) -> None:
        replies.put((ticket, *_outcome(future)))

    def submit() -> None:
        references: dict[int, Any] = {}
        while message := requests.get():
            (ticket,), request = TICKET.unpack_from(message), bytes(message[TICKET.size :])
            try:
                if request:
                    references[ticket] = task.remote(versions, shared, request)
                elif (reference := references.pop(ticket, None)) is not None:
                    # The callback holds the reference, or Ray would drop the answer.
                    reference.future().add_done_callback(functools.partial(done, ticket, reference))
            except Exception as error:
                replies.put((ticket, *_lost_cluster(error)))

    threading.Thread(target=submit, daemon=True).start()
    replies.put((0, READY, b""))
    cores, counted = 0, -_COUNT_CORES_SECONDS
    while True:
        ticket, outcome, data = replies.get()
        if outcome in (READY, ANSWERED) and time.monotonic() - counted > _COUNT_CORES_SECONDS:
            cores, counted = int(ray.cluster_resources().get("CPU", 0)), time.monotonic()
        frames.send(stream, REPLY.pack(ticket, outcome, cores), data)


if __name__ == "__main__":
    main()
