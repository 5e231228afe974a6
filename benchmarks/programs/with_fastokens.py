"""Parses and encodes all documents of a file, and does nothing else with them."""

import json
import time

import fastokens

from benchmarks.programs.stopwatch import job


def main() -> None:
    options = job()
    with open(options["definition"], encoding="utf-8") as definition:
        engine = fastokens.Tokenizer.from_json_str(definition.read())
    engine.encode_batch_flat(["Ready?", "Ready."])
    started = time.perf_counter()
    with open(options["source"], "rb") as file:
        ids, _ = engine.encode_batch_flat([json.loads(line)["text"] for line in file])
    print("encoded", time.perf_counter() - started, len(ids) // 4, flush=True)


if __name__ == "__main__":
    main()
