"""A process that is one build's Ray driver: chunks come in on standard input, and answers go back.

It is a process of its own because Ray starts threads and may end a driver that loses its cluster,
and because its end makes Ray stop the build's tasks. The first message is the cluster's address,
the versions that its workers must have, and what they make their mapper from. The one
argument is the descriptor of a second socket, on which the build asks for portions of remote files.
"""

import functools
import io
import json
import logging
import os
import pickle
import queue
import sys
import threading
import time
from collections.abc import Callable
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
    PortionKey,
)
from calibfeed_server.builds.executors.ray_portions import RayPortions

# A chunk that has ended so many workers is left to the server, whose limits then judge it.
_RETRIES = 8
_COUNT_CORES_SECONDS = 5.0
# The actors that read remote files. One cuts records far faster than the fold takes their tokens,
# so further ones only overlap their waits for the network.
_MOST_READERS = 4

_versions_here: dict[str, str] = {}


def _failure(kind: str, message: str) -> tuple[int, bytes]:
    return FAILED, json.dumps([kind, message]).encode()


def _on_worker(versions: dict[str, str], job: str, *arguments: Any) -> tuple[Any, ...]:
    """Does one of the jobs of `ray_worker`, if this worker has the server's versions.

    Ray sends the code of this module along, so it also runs where calibfeed is missing or old.
    """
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
        from calibfeed_server.builds.executors.ray_worker import attempt
    except ImportError as error:
        return _failure(
            "InvalidRequest",
            f"A Ray worker cannot run this version of calibfeed: {error}. Install the server's "
            "version on every node, with the same extras.",
        )
    return attempt(job, *arguments)


def map_chunk(versions: dict[str, str], setup: list[Any], request: bytes, *portions: bytes) -> Any:
    """The Ray task."""
    return _on_worker(versions, "map", setup[0], request, portions)


class PortionReader:
    """The Ray actor. Its process keeps its places in the files that it reads."""

    def read(self, versions: dict[str, str], setup: list[Any], key: PortionKey) -> Any:
        """Two objects: the outcome with the portion's outline, and its records."""
        outcome, outline, *records = _on_worker(versions, "read", setup[0], key)
        return (outcome, outline), b"".join(records)


def _outcome(result: Callable[[], Any]) -> tuple[int, bytes]:
    from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError, WorkerCrashedError

    try:
        outcome, data = result()
    except (WorkerCrashedError, OutOfMemoryError, ObjectLostError, RayActorError):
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

    def start_readers() -> list[Any]:
        # An actor that names no resources is placed on a node with a CPU, and then holds none.
        reader: Any = ray.remote(max_restarts=-1, max_task_retries=_RETRIES)(PortionReader)
        return [reader.remote() for _ in range(min(max(cores, 1), _MOST_READERS))]

    portions = RayPortions(start_readers, (versions, shared))

    def done(ticket: int, reference: Any, future: Any) -> None:
        replies.put((ticket, *_outcome(future.result)))

    def submit() -> None:
        references: dict[int, Any] = {}
        while message := requests.get():
            (ticket,), request = TICKET.unpack_from(message), bytes(message[TICKET.size :])
            try:
                if request:
                    request, keys = pickle.loads(request)
                    held = map(portions.records, keys)
                    references[ticket] = task.remote(versions, shared, request, *held)
                elif (reference := references.pop(ticket, None)) is not None:
                    # The callback holds the reference, or Ray would drop the answer.
                    reference.future().add_done_callback(functools.partial(done, ticket, reference))
            except Exception as error:
                replies.put((ticket, *_lost_cluster(error)))

    threading.Thread(target=submit, daemon=True).start()
    readers = io.FileIO(int(sys.argv[1]), "r+")
    threading.Thread(target=portions.serve, args=(readers, _outcome), daemon=True).start()
    replies.put((0, READY, b""))
    cores, counted = 0, -_COUNT_CORES_SECONDS
    while True:
        ticket, outcome, data = replies.get()
        if outcome in (READY, ANSWERED) and time.monotonic() - counted > _COUNT_CORES_SECONDS:
            cores, counted = int(ray.cluster_resources().get("CPU", 0)), time.monotonic()
        frames.send(stream, REPLY.pack(ticket, outcome, cores), data)


if __name__ == "__main__":
    main()
