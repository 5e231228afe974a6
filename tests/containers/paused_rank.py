"""A worker that reads one batch, waits for a line of input, and then reads the rest."""

import json
import sys

import calibfeed

rows = [{"input_ids": list(range(number, number + 64))} for number in range(64)]
recipe = calibfeed.Recipe(
    calibfeed.Source(rows=rows), tokenizer="openai-community/gpt2", num_samples=None, shuffle=False
)
# Each of these batches is a call of its own, so none can be on its way before the pause.
options = {"layout": "dynamic", "job": "paused", "prefetch": 0, "group_size": 2}
batches = iter(calibfeed.Client().prepare(recipe).numpy(**options))
print(json.dumps(next(batches)["input_ids"].tolist()), flush=True)
sys.stdin.readline()
print(json.dumps([batch["input_ids"][0].tolist() for batch in batches]))
