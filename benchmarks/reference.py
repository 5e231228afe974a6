"""The right rows, from transformers alone."""

import functools
import itertools
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import AutoProcessor, AutoTokenizer

from benchmarks import corpora
from benchmarks.programs.stopwatch import PROCESSOR, SEED, SEQ_LEN, TOKENIZER, as_messages, digest
from calibfeed_server.store.table import TABLE_FILE, Table


class WrongRows(Exception):
    """A side delivered something other than what it was timed for."""


def expect(right: bool, who: str) -> None:
    if not right:
        raise WrongRows(f"{who} did not deliver the expected rows.")


def download() -> None:
    _tokenizer()
    AutoProcessor.from_pretrained(PROCESSOR)


def check_sample(rows: list[str], source: Path, cache: Path, count: int) -> None:
    """calibfeed's rows are `count` different records, each as transformers encodes it."""
    tables = [Table(path) for path in cache.glob(f"tables/*/{TABLE_FILE}")]
    (table,) = (table for table in tables if table.num_rows == count)
    chosen = [int(table.record_indexes[row][0]) for row in range(count)]
    expect(len(set(chosen)) == count and rows == encoded(source, chosen), "calibfeed")


def check_chats(table: Table, source: Path, *, masked: bool) -> None:
    """Each row has its chat's ids, and any mask is the one that generation tags would give."""
    for row in range(table.num_rows):
        index = int(table.record_indexes[row][0])
        expect(digest(table.input_ids[row].tolist()) == _digest(source, index), "calibfeed")
        if masked:
            mask = table.loss_mask[row].tolist() if table.loss_mask else None
            expect(mask == _mask(source, index), "calibfeed's mask")


@functools.cache
def _mask(source: Path, index: int) -> list[int]:
    turn = "+ message['content'] + '<|im_end|>' + '\n'}}"
    said = "{{ message['content'] + '<|im_end|>' }}"
    tagged = (
        "}}{% if message['role'] == 'assistant' %}{% generation %}" + said + "{% endgeneration %}"
        "{% else %}" + said + "{% endif %}{{ '\n' }}"
    )
    encoded = _tokenizer().apply_chat_template(
        as_messages(_records(source)[index]["conversations"]),
        chat_template=_tokenizer().chat_template.replace(turn, tagged),
        return_assistant_tokens_mask=True,
    )
    return list(encoded["assistant_masks"][:SEQ_LEN])


def encoded(source: Path, indexes: Iterable[int]) -> list[str]:
    """Indexes wrap, as a larger source is the corpus several times over."""
    count = len(_records(source))
    return [_digest(source, index % count) for index in indexes]


def auto_round_rows(source: Path, count: int) -> list[str]:
    texts = [record["text"].rstrip() for record in _records(source)]
    random.Random(SEED).shuffle(texts)
    rows = (_ids({"text": text}) for text in texts)
    kept = (ids for ids in rows if len(ids) == SEQ_LEN and ids.count(ids[-1]) <= SEQ_LEN // 2)
    return list(map(digest, itertools.islice(kept, count)))


@functools.cache
def _digest(source: Path, index: int) -> str:
    return digest(_ids(_records(source)[index]))


def _ids(record: dict[str, Any]) -> list[int]:
    tokenizer, plain = _tokenizer(), "text" in record
    text = (
        record["text"]
        if plain
        else tokenizer.apply_chat_template(as_messages(record["conversations"]), tokenize=False)
    )
    ids: list[int] = tokenizer(text, add_special_tokens=plain, truncation=True, max_length=SEQ_LEN)[
        "input_ids"
    ]
    return ids


_records = functools.cache(corpora.read)


@functools.cache
def _tokenizer() -> Any:
    return AutoTokenizer.from_pretrained(TOKENIZER)
