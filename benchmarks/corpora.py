"""Two corpora cut from Python's manual and standard library, which every machine has."""

import json
import random
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

DOCS = "docs.jsonl"
CHATS = "chats.jsonl"


def write(folder: Path, rows: int) -> Path:
    """Sizes are log-normal, so that about a fifth of the documents reach 2,048 tokens."""
    text, rng = _text(), random.Random(0)

    def passage(median: int) -> str:
        size = min(20 + int(median * rng.lognormvariate(0, 1.1)), 200_000)
        start = rng.randrange(len(text) - size)
        return text[start : start + size].strip() or "Blank."

    def chat() -> dict[str, Any]:
        speakers = [("human", 250), ("gpt", 1200)] * rng.randint(1, 3)
        return {"conversations": [{"from": who, "value": passage(size)} for who, size in speakers]}

    with (folder / DOCS).open("w") as docs, (folder / CHATS).open("w") as chats:
        for _ in range(rows):
            print(json.dumps({"text": passage(3000)}), file=docs)
            print(json.dumps(chat()), file=chats)
    return folder


def read(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]


def _text() -> str:
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return "\n\n".join([*topics.values(), *(path.read_text("utf-8") for path in modules)])
