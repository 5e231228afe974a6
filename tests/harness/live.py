"""Live tables whose rows follow from arithmetic, and readers that run beside the test."""

import queue
import threading
import uuid

import numpy as np

from harness.models import SMOL


def new_name():
    return f"live-{uuid.uuid4().hex[:8]}x"


def open_writer(client, name=None, **options):
    return client.writer(name or new_name(), **{"tokenizer": SMOL, **options})


def numbered(start, stop):
    """Records whose row `n` holds the token `100 + n`, four times."""
    return [{"input_ids": [100 + number] * 4} for number in range(start, stop)]


def numbers(batch):
    return [row[0] - 100 for row in batch["input_ids"].tolist()]


def all_numbers(loader):
    return list(map(numbers, loader))


def large_puts(count):
    """Matrices of ids. A worker examines the first of them, and the others are stored without."""
    return list(np.random.default_rng(0).integers(2, 2000, (count, 64, 2048)))


def ids_of(batches):
    return [batch["input_ids"] for batch in batches]


class Reading:
    """Runs a loader in a thread. `next` gives its next batch, None at its end, or its error."""

    def __init__(self, loader):
        self._got = queue.SimpleQueue()
        threading.Thread(target=self._run, args=(loader,), daemon=True).start()

    def _run(self, loader):
        try:
            for batch in loader:
                self._got.put(numbers(batch))
            self._got.put(None)
        except Exception as error:
            self._got.put(error)

    def next(self):
        if isinstance(got := self._got.get(timeout=120), Exception):
            raise got
        return got

    def rest(self):
        return list(iter(self.next, None))
