"""calibfeed's side of `exchange`."""

from typing import Any

import calibfeed
from benchmarks.programs import exchange
from benchmarks.programs.stopwatch import job


def _writer(options: dict[str, Any], queue: str) -> Any:
    return calibfeed.Client(options["server"]).writer(queue, tokenizer=options["tokenizer"])


class Reader:
    def __init__(self, options: dict[str, Any], queue: str, number: int) -> None:
        _writer(options, queue)
        share: dict[str, Any] = {"dp_rank": number, "dp_size": exchange.EACH}
        table = calibfeed.Client(options["server"]).dataset(queue)
        if options["layout"] == "dynamic":  # It claims one batch at a time, as TransferQueue's do.
            share |= {"job": queue, "prefetch": 0}
        self._batches = iter(
            table.loader(layout=options["layout"], batch_size=exchange.ROWS, **share)
        )

    def next(self) -> Any:
        return next(self._batches)["input_ids"]


if __name__ == "__main__":
    exchange.measure(_writer, Reader, job(), calibfeed.Client(job()["server"]).remove)
