"""Ranks of a launch as real processes. Run as a program, this is one such rank."""

import asyncio
import json
import logging
import os
import sys
import time
from pathlib import Path


def slurm(rank, job="7001", step="0", **more):
    """What srun sets for one of two tasks."""
    step = {"SLURM_JOB_ID": job, "SLURM_STEP_ID": step, "SLURM_STEP_NUM_TASKS": "2"}
    return {**step, "SLURM_PROCID": str(rank), **more}


def grow(path):
    with open(path, "a") as file:
        print(json.dumps({"text": "w7 w8 w9"}), file=file)


def run_rank(env, source, tokenizer, server="", way="blocking"):
    """Returns the rank's table and warnings."""
    from harness.commands import run

    return json.loads(run(sys.executable, __file__, source, tokenizer, server, way, env=env))


def _table_id(source, tokenizer, server, way):
    import calibfeed

    recipe = calibfeed.Recipe(source, tokenizer=tokenizer, num_samples=None, seq_len=3)
    if way == "loader":
        return calibfeed.loader(recipe, server=server or None).state_dict()["dataset"]
    if way == "async":
        table = asyncio.run(calibfeed.AsyncClient(server or None).prepare(recipe))
    else:
        table = calibfeed.Client(server or None).prepare(recipe)
    table.numpy()
    return table.id


def _main(source, tokenizer, server, way, results=None):
    """With a folder of `results`, rank 1 goes first, and the source may grow before rank 0."""
    warnings, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("calibfeed").addHandler(handler)
    if results and os.environ["RANK"] == "0":
        deadline = time.monotonic() + 120
        while not Path(results, "1").exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        if way == "growing":
            grow(source)
    if not (way == "rank 0 alone" and os.environ["RANK"] == "1"):
        id = _table_id(source, tokenizer, server, way)
    else:
        id = None
    said = json.dumps({"id": id, "warnings": [one for one in warnings if "launch" in one]})
    print(said)
    if results:
        Path(results, os.environ["RANK"]).write_text(said)


if __name__ == "__main__":
    del sys.path[0]  # The modules beside this one would hide libraries of their names.
    _main(*sys.argv[1:])
