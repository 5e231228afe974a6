"""A worker process: tasks come in on standard input, and JSON lines go back.

Tasks are pickled by the server that started this process; no caller's bytes are ever unpickled.
The only argument is the number of the socket for the server's orders; see `server_link`.
"""

import functools
import gc
import io
import os
import pickle
import queue
import socket
import sys
import threading
from typing import TYPE_CHECKING, NoReturn

from calibfeed_server.builds import forking, frames
from calibfeed_server.builds.server_link import ServerLink, end_without_server

if TYPE_CHECKING:
    from calibfeed_server.sources.access import Access

# The arrays of a chunk and of a table's batch then reuse the pages of those before them.
_LARGEST_REUSED = 16 * 1024**2
_MOST_REUSED = 32 * 1024**2

Tasks = queue.SimpleQueue[bytearray]


def _tasks_from(descriptor: int) -> Tasks:
    """Queues what the server sends. Ends the process when the server ends, even during a build."""
    stream, tasks = forking.private(io.FileIO(descriptor)), Tasks()

    def read() -> None:
        try:
            while True:
                tasks.put(frames.receive(stream))
        finally:
            end_without_server()

    threading.Thread(target=read, daemon=True).start()
    return tasks


def _link(answers: int, orders: int, access: "Access") -> ServerLink:
    serve_copy = functools.partial(_serve_copy, access)
    cores = access.settings.build_cores
    return ServerLink(io.FileIO(answers, "w"), socket.socket(fileno=orders), serve_copy, cores)


def _serve_copy(access: "Access", tasks: int, orders: int) -> NoReturn:
    link = _link(os.dup(tasks), orders, access)
    link.send(pid=os.getpid())
    _serve(_tasks_from(tasks), link, access, server=None)


def _serve(tasks: Tasks, link: ServerLink, access: "Access", server: int | None) -> NoReturn:
    """Runs tasks for ever. `server` is the server's process id, if it is this process's parent."""
    from calibfeed.contract import errors
    from calibfeed_server.runtime import failures, hidden_torch
    from calibfeed_server.store.local import disk

    while True:
        task = pickle.loads(tasks.get())
        try:
            link.begin_task()
            link.send(result=task.run(access, link))
        except hidden_torch.NeedsTorch:
            link.send(needs_torch=True)
        except Exception as error:
            if server and os.getppid() != server:  # Another may have swept its files away by now.
                end_without_server()
            failure = failures.typed(error)
            link.send(
                error=errors.kind_of(failure).__name__,
                message=str(failure),
                disk_full=disk.is_full(error, access.settings.cache_dir),
            )


def main() -> None:
    server, orders = os.getppid(), int(sys.argv[1])
    os.set_inheritable(orders, False)
    tasks, answers = _tasks_from(os.dup(0)), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # A library that prints must not write among the answers.

    gc.disable()  # Imports make many objects and no garbage.
    from calibfeed_server.runtime import allocator, hidden_torch, logs
    from calibfeed_server.sources.access import Access
    from calibfeed_server.store.local.cache import Cache

    settings, with_torch = pickle.loads(tasks.get())
    if not with_torch:
        hidden_torch.hide()
    logs.configure(settings)
    allocator.keep_freed_memory(_LARGEST_REUSED, _MOST_REUSED)
    cache = Cache(settings)
    access = Access(settings, cache.memo, cache.uploads)
    # Before the first task comes, so that it overlaps with the caller's upload.
    import calibfeed_server.builds.executors.opening
    import calibfeed_server.compat.table
    import calibfeed_server.pipeline.build  # noqa: F401

    gc.freeze()
    gc.enable()
    _serve(tasks, _link(answers, orders, access), access, server)


if __name__ == "__main__":
    main()
