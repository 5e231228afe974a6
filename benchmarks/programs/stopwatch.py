"""How every side is timed. It needs only the standard library and the side's own loader."""

import array
import hashlib
import json
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROCESSOR = "HuggingFaceTB/SmolVLM-256M-Instruct"
SEQ_LEN = 2048
SEED = 42

_ROLES = {"human": "user", "gpt": "assistant"}


def job() -> dict[str, Any]:
    return dict(json.loads(sys.argv[1]))


def as_messages(turns: list[dict[str, str]]) -> list[dict[str, str]]:
    return [{"role": _ROLES.get(t["from"], t["from"]), "content": t["value"]} for t in turns]


def digest(ids: list[int]) -> str:
    return hashlib.sha256(array.array("q", ids)).hexdigest()[:16]


def token_rows(batch: Any) -> list[str]:
    pairs = zip(batch["input_ids"], batch["attention_mask"], strict=True)
    return [digest(ids[mask == 1].tolist()) for ids, mask in pairs]


def time_loader(
    make: Callable[[], Iterable[Any]], describe: Callable[[Any], list[str]] = token_rows
) -> None:
    """Waits for a line, then times `make` and one pass. Stays until standard input closes."""
    print("ready", flush=True)
    sys.stdin.readline()
    started, cpu_before = time.perf_counter(), time.process_time()
    iterator = iter(make())
    batches = [next(iterator)]
    first = time.perf_counter() - started
    batches.extend(iterator)
    last, cpu = time.perf_counter() - started, time.process_time() - cpu_before
    rows = [row for batch in batches for row in describe(batch)]
    result = {"first": first, "last": last, "cpu": cpu, "rows": rows}
    print("result", json.dumps(result), flush=True)
    sys.stdin.read()
