"""Image chats for four ranks and for one, beside each rank running the processor on its share."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks import reference
from benchmarks.processes import Timed, program, server, together
from benchmarks.programs.stopwatch import PROCESSOR
from benchmarks.results import Figure, Row
from benchmarks.run import Run

_RANKS = 4
_MOST_REPEATS = 3
_PEER = "each rank's own processor"


def measure(run: Run) -> Iterator[Row]:
    count = run.size(64)
    job = {
        "source": _write_chats(run.folder / "images", count, seed=0),
        "num_samples": count,
        "dp_size": _RANKS,
    }
    # These are other records than the ranks', so the server that has served those is cold for them.
    source = _write_chats(run.folder / "single", run.size(32), seed=1)
    single_job = {"source": source, "num_samples": run.size(32), "dp_size": 1}
    seconds: dict[str, list[float]] = defaultdict(list)
    for _ in range(min(run.repeats, _MOST_REPEATS)):
        with run.scratch() as folder, server(folder) as named:
            served = {"server": named.address, "tokenizer": PROCESSOR, "shuffle": False}
            ours = job | served
            passes = {
                name: _ranks(options, folder)
                for name, options in ((_PEER, job), ("cold", ours), ("cached", ours))
            }
            (own,), (built,) = (_ranks(each, folder) for each in (single_job, single_job | served))
            halves = _ranks(single_job | {"dp_size": 2}, folder)
        reference.expect(built.rows == own.rows and len(own.rows) == run.size(32), "one rank")
        reference.expect(halves[0].rows + halves[1].rows == own.rows, "two processes")
        seconds["halves"].append(max(half.last for half in halves))
        seconds["own"].append(own.last)
        seconds["built"].append(built.last)
        for name, ranks in passes.items():
            same = [rank.rows for rank in ranks] == [rank.rows for rank in passes[_PEER]]
            reference.expect(same and sum(len(rank.rows) for rank in ranks) == count, name)
            seconds[name].append(max(rank.last for rank in ranks))
    for name, bound in (("cold", None), ("cached", 5)):
        ours_figure, theirs = Figure("calibfeed", "s", seconds[name]), seconds[_PEER]
        yield Row(f"Image chats, {name}", ours_figure, Figure(_PEER, "s", theirs), "faster", bound)
    work = f"{run.size(32)} image chats, cold, with the processor loaded"
    one = Figure("one process calling the processor", "s", seconds["own"])
    yield Row(work, Figure("calibfeed", "s", seconds["built"]), one, "faster", 1.5)
    two = Figure("two processes", "s", seconds["halves"])
    yield Row("The same by the processor alone, on two cores", two, one, "faster")


def _ranks(job: dict[str, Any], folder: Path) -> list[Timed]:
    with contextlib.ExitStack() as stack:
        programs = [
            stack.enter_context(program("with_images", job | {"dp_rank": rank}, folder))
            for rank in range(job["dp_size"])
        ]
        for each in programs:
            each.line("ready")
        return together(programs)


def _write_chats(folder: Path, count: int, seed: int) -> Path:
    """Each has a JPEG of 640 x 480, with smooth shapes and some grain."""
    rng, path = np.random.default_rng(seed), folder / "chats.jsonl"
    path.parent.mkdir()
    with path.open("w") as file:
        for number in range(count):
            shapes = Image.fromarray(rng.integers(16, 240, (12, 16, 3), np.uint8))
            pixels = np.asarray(shapes.resize((640, 480), Image.Resampling.BILINEAR))
            grain = rng.integers(0, 16, pixels.shape, np.uint8)
            Image.fromarray(pixels + grain).save(path.with_name(f"{number}.jpg"))
            question = [{"type": "image"}, {"type": "text", "text": "What does this show?"}]
            answer = [{"type": "text", "text": f"Patches of colour, in picture {number}."}]
            turns = [
                {"role": "user", "content": question},
                {"role": "assistant", "content": answer},
            ]
            print(json.dumps({"messages": turns, "images": [f"{number}.jpg"]}), file=file)
    return path
