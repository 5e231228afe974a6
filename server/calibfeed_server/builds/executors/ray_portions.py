"""In a Ray driver: has a few actors read portions of remote files, and keeps them on the cluster.

The driver holds only references. If a node is lost, Ray has an actor read its portions again.
"""

import functools
import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any

from calibfeed_server.builds import frames
from calibfeed_server.builds.executors.ray_messages import PortionKey

Outcome = tuple[int, bytes]


class RayPortions:
    def __init__(self, start: Callable[[], Sequence[Any]], arguments: tuple[Any, ...]) -> None:
        """`start` starts the actors. Their `read` takes `arguments` and then a portion's key."""
        self._start, self._arguments = start, arguments
        self._actors: Sequence[Any] = ()
        self._references: dict[PortionKey, Sequence[Any]] = {}  # An outline's, and its records'.

    def records(self, key: PortionKey) -> Any:
        """The reference to a portion's pickled records."""
        return self._references[key][1]

    def serve(self, stream: io.RawIOBase, outcome: Callable[[Callable[[], Any]], Outcome]) -> None:
        """Answers `RayReaders`. `outcome` calls a function, and makes an outcome of its errors."""
        while True:
            keys, dropped = pickle.loads(frames.receive(stream))
            for key in dropped:
                self._references.pop(key, None)
            frames.send(stream, pickle.dumps(outcome(functools.partial(self._first_of, keys))))

    def _first_of(self, keys: Sequence[PortionKey]) -> Any:
        """Has all these portions read, and waits for the outline of the first."""
        import ray

        self._actors = self._actors or self._start()
        for key in keys:
            if key not in self._references:
                # The actor that has read a portion has its stretch open at the next one.
                actor = self._actors[(key[0] + key[1]) % len(self._actors)]
                read = actor.read.options(num_returns=2)
                self._references[key] = read.remote(*self._arguments, key)
        return ray.get(self._references[keys[0]][0])
