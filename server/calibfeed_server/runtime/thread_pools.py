"""Whether a worker's libraries may use their thread pools.

Each pool is as wide as the server's cores, and cannot be resized. So a worker that has only a share
of the cores, or whose copies use some, leaves them idle.
"""

import os
import sys

_PARALLEL = "TOKENIZERS_PARALLELISM"  # `tokenizers` reads it at each call.


class _Pools:
    def __init__(self) -> None:
        self.resting = False  # fastokens has no switch, so its caller looks at this.
        self._lost = False
        self._parallel = os.environ.get(_PARALLEL, "true")
        self._torch_threads: int | None = None

    def rest(self, resting: bool) -> None:
        """Has the libraries work on the calling thread alone, or use their pools again."""
        if not self._lost:
            self.resting = resting
            self._tell_libraries(resting)

    def after_fork(self) -> None:
        """For a forked copy, which has none of its parent's threads. fastokens notices that."""
        self._lost, self.resting = True, False
        self._tell_libraries(resting=True)

    def _tell_libraries(self, resting: bool) -> None:
        os.environ[_PARALLEL] = "false" if resting else self._parallel
        if torch := sys.modules.get("torch"):
            self._torch_threads = self._torch_threads or torch.get_num_threads()
            torch.set_num_threads(1 if resting else self._torch_threads)


POOLS = _Pools()
