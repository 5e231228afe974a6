"""calibfeed's side of `exchange`."""

from typing import Any

import calibfeed
from benchmarks.programs import exchange
from benchmarks.programs.stopwatch import TOKENIZER, job


def _writer(options: dict[str, Any], queue: str) -> Any:
    return calibfeed.Client(options["server"]).writer(queue, tokenizer=TOKENIZER)


class Reader:
    def __init__(self, options: dict[str, Any], queue: str, number: int) -> None:
        _writer(options, queue)
        share = {"dp_rank": number, "dp_size": exchange.EACH, "batch_size": exchange.ROWS}
        table = calibfeed.Client(options["server"]).dataset(queue)
        self._batches = iter(table.loader(layout="strided", **share))

    def next(self) -> Any:
        return next(self._batches)["input_ids"]


if __name__ == "__main__":
    exchange.measure(_writer, Reader, job(), calibfeed.Client(job()["server"]).remove)
