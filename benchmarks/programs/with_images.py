"""One rank's image batches: from a named server, or else from its own calls of the processor."""

import hashlib
import importlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.programs.stopwatch import PROCESSOR, job, time_loader

# All of a share's pixels would take gigabytes to keep, and longer to hash than to deliver.
_EVERY = 997


def own_batches(
    processor: Any, source: str, num_samples: int, dp_rank: int, dp_size: int
) -> Iterator[Any]:
    from PIL import Image

    lines = Path(source).read_text().splitlines()
    for line in lines[num_samples * dp_rank // dp_size : num_samples * (dp_rank + 1) // dp_size]:
        record = json.loads(line)
        images = [Image.open(Path(source).with_name(name)) for name in record["images"]]
        text = processor.apply_chat_template(record["messages"])
        yield processor(text=[text], images=[images], return_tensors="pt")


def thinned(batches: Iterable[Any]) -> Iterator[Any]:
    for batch in batches:
        yield {
            name: (t.shape, t.dtype, t.flatten()[:: _EVERY if t.ndim > 2 else 1].numpy().tobytes())
            for name, t in sorted(batch.items())
        }


def describe(batch: Any) -> list[str]:
    return [hashlib.sha256(repr(batch).encode()).hexdigest()]


if __name__ == "__main__":
    options = job()
    if "server" in options:
        loader = importlib.import_module("calibfeed").loader
        importlib.import_module("calibfeed.loading.torch_loader")
        time_loader(lambda: thinned(loader(**options)), describe)
    else:
        loaded = importlib.import_module("transformers").AutoProcessor.from_pretrained(PROCESSOR)
        next(own_batches(loaded, options["source"], 1, 0, 1))  # A first call costs more.
        time_loader(lambda: thinned(own_batches(loaded, **options)), describe)
