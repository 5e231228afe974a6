"""Two producers and two readers of one queue of rows, each in a process of its own.

A side's module gives `Producer` and `Reader`. This needs only torch.
"""

import multiprocessing
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

ROWS, SEQ_LEN = 64, 2048
EACH = 2
IDS_BELOW = 49_000


def rows_of(producer: int, ids_below: int = IDS_BELOW) -> torch.Tensor:
    generator = torch.Generator().manual_seed(producer)
    return torch.randint(100, ids_below, (ROWS, SEQ_LEN), generator=generator)


def _await_turn(start: Any) -> None:
    start.wait()  # Until all four are ready.
    start.wait()  # Until the other sides have had their turns.


def _produce(kind: Any, job: dict[str, Any], number: int, start: Any, done: Any) -> None:
    rows, count = rows_of(number, job["ids_below"]), job["puts"] * ROWS
    # Every row of a queue ends in an id of its own, which shows the readers which rows came.
    own_ends = torch.arange(number * count, (number + 1) * count).view(-1, ROWS).numpy()
    last_column = rows.numpy()[:, -1]
    for queue in job["queues"]:
        producer = kind(job, queue)
        _await_turn(start)
        began = time.monotonic()
        for ends in own_ends:
            last_column[:] = ends
            producer.put(rows)
        done.put((began, []))


def _read(kind: Any, job: dict[str, Any], number: int, start: Any, done: Any) -> None:
    for queue in job["queues"]:
        reader = kind(job, queue, number)
        _await_turn(start)
        # Each reads as many batches as one producer puts.
        ends = [reader.next()[:, -1].clone() for _ in range(job["puts"])]
        done.put((time.monotonic(), torch.cat(ends).tolist()))


def measure(
    producer: Any,
    reader: Any,
    job: dict[str, Any],
    clear: Callable[[str], object] = lambda queue: None,
) -> None:
    """Prints each queue's tokens a second, from the first put to the last batch.

    Before each queue, it says that it is ready and waits for a line. After it, `clear` is called
    outside the timing.
    """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # An orderly exit ends the children too.
    context = multiprocessing.get_context("spawn")
    start, done = context.Barrier(2 * EACH + 1), context.Queue()
    processes = [
        context.Process(target=work, args=(kind, job, number, start, done), daemon=True)
        for work, kind in ((_produce, producer), (_read, reader))
        for number in range(EACH)
    ]
    for process in processes:
        process.start()
    expected = list(range(EACH * job["puts"] * ROWS))
    for queue in job["queues"]:
        start.wait(600)
        print("ready", flush=True)
        sys.stdin.readline()
        start.wait(600)
        # The producers say when they began, and the readers when they ended.
        times, ends = zip(*(done.get(timeout=600) for _ in processes), strict=True)
        if sorted(end for each in ends for end in each) != expected:
            raise AssertionError("The readers did not get the rows that were put.")
        clear(queue)
        print("rate", len(expected) * SEQ_LEN / (max(times) - min(times)), flush=True)
    print("ready", flush=True)
    sys.stdin.readline()  # Ending takes time, which no other side is to pay for.
