"""Sample files cut from Python's own manual, which is real text that every machine has."""

import json
import random
from pydoc_data.topics import topics

import pyarrow as pa
import pyarrow.parquet as pq

ROWS = 600


def passages(shortest, longest, seed):
    """`ROWS` passages whose lengths, in characters, lie between the bounds."""
    text = " ".join(" ".join(topics.values()).split())
    rng = random.Random(seed)
    starts = rng.sample(range(len(text) - longest), ROWS)
    return [text[start : start + rng.randint(shortest, longest)].strip() for start in starts]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_corpus(path, seed=0):
    return write_jsonl(path, [{"text": text} for text in passages(500, 13_000, seed)])


def write_chats(path):
    turns = zip(passages(50, 400, seed=1), passages(200, 4000, seed=2), strict=True)
    chats = [
        [{"role": "user", "content": asked}, {"role": "assistant", "content": said}]
        for asked, said in turns
    ]
    return write_jsonl(path, [{"messages": chat} for chat in chats])


def write_questions(path):
    columns = {"question": passages(100, 400, seed=3), "answer": passages(100, 800, seed=4)}
    pq.write_table(pa.table(columns), path)
    return path
