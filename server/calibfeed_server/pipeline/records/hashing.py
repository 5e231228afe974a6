"""The hashes by which a record is known again, in its own table and in another."""

import functools
import hashlib
import itertools
import json
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from calibfeed_server.pipeline.items import MARKS, Chat, Ids, RecordKey, Tokens, Waveform
from calibfeed_server.pipeline.samples import Samples
from calibfeed_server.store.record_hashes import HASH_BYTES, Hashes
from calibfeed_server.store.row_blocks import Counts, Lists, Values

_TOKENS = b"\xff"  # No text starts so.
_WHITE_SPACE = b" \t\r\n"
_BLOCK_BYTES = 128 * 1024  # The places of so many bytes stay in the processor's cache.


def record_key(
    file: str, index: int, content: str | Chat | Tokens, prompt: Chat | None = None
) -> RecordKey:
    """What a record's hashes are made from. `file` stands for the bytes of its file.

    `prompt` is the part that gives its row, if that is not the whole. Hashing waits until the
    record is known not to be dropped.
    """
    part = None if prompt is None else _hashed_part(prompt)
    return RecordKey(f"{file} {index}", _hashed_part(content), part)


def with_attachment(key: RecordKey, data: bytes | Waveform) -> RecordKey:
    """The key with one more image or clip as a part of the record's content."""
    own = _hash(data if isinstance(data, bytes) else np.array(data.samples, "<f4").tobytes())
    return key._replace(attachments=(*key.attachments, own))


def record_hashes(keys: Sequence[RecordKey]) -> Hashes:
    """For each record: the hashes of its position, its content, and the part that gives its row."""
    parts = [part for key in keys for part in (key.content, key.prompt) if part is not None]
    texts = _without_white_space([_without_marks(part) for part in parts if isinstance(part, str)])
    hashed = (
        _hash(next(texts) if isinstance(part, str) else _TOKENS + part.tobytes()) for part in parts
    )
    found = []
    for key in keys:
        whole = next(hashed)
        part = whole if key.prompt is None else next(hashed)
        for own in key.attachments:
            whole, part = _hash(whole + own), _hash(part + own)
        found += [_hash(key.position.encode(errors="surrogatepass")), whole, part]
    return np.frombuffer(b"".join(found), "<u8").reshape(-1, 3)


def token_hashes(files: Sequence[str], numbers: Counts, indexes: Counts, tokens: Lists) -> Hashes:
    """`record_hashes` of many records that are tokens. `numbers` say which file each is in."""
    names = {at: f"{files[at]} ".encode(errors="surrogatepass") for at in set(numbers.tolist())}
    places = zip(numbers.tolist(), indexes.tolist(), strict=True)
    positions = _digests(b"%s%d" % (names[number], index) for number, index in places)
    contents = _digests(_TOKENS + data for data in _bytes_of(tokens))
    return np.stack([positions[:, 0], contents[:, 0], contents[:, 0]], axis=1)


def sample_digests(samples: Samples) -> Values:
    """For each sample, 16 bytes that are equal for samples with the same tokens and tensors."""
    data: Iterable[Any] = _bytes_of(Lists(samples.flat(samples.ids), samples.sizes))
    if tensors := samples.tensors():
        data = map(b"".join, zip(data, tensors, strict=True))
    return _digests(data)[:, :2].copy().view("V16")[:, 0]


def sample_checksums(samples: Samples) -> Hashes:
    """Like `sample_digests`, far faster, and only good enough to estimate a share of duplicates."""
    tokens = _bytes_of(Lists(samples.flat(samples.ids), samples.sizes))
    checks = np.fromiter(map(xxhash.xxh3_64_intdigest, tokens), np.uint64, len(samples))
    for at, tensors in enumerate(samples.tensors()):
        if len(tensors):
            checks[at] = xxhash.xxh3_64_intdigest(tensors, int(checks[at]))
    return checks


def _bytes_of(lists: Lists) -> Iterator[memoryview]:
    data, ends = lists.values.view(np.uint8).data, (np.cumsum(lists.lengths) * 4).tolist()
    return (data[low:high] for low, high in zip([0, *ends], ends, strict=False))


def _digests(data: Iterable[Any]) -> Hashes:
    """The SHA-256 of each, as a row of four numbers."""
    joined = b"".join([hashlib.sha256(each).digest() for each in data])
    return np.frombuffer(joined, "<u8").reshape(-1, 4)


def _hashed_part(content: str | Chat | Tokens) -> str | Ids:
    """The content before any template or cut, and without roles.

    So a question and its answer are the same record as a chat, as two columns and as one text.
    """
    if isinstance(content, Tokens):
        return content.ids
    return content if isinstance(content, str) else "".join(_words(content))


def _without_marks(text: str) -> bytes:
    """A text's UTF-8, without the marks of media."""
    if MARKS["image"][0] in text:  # Every mark starts with this character.
        for mark in MARKS.values():
            text = text.replace(mark, "")
    return text.encode(errors="surrogatepass")


def _without_white_space(texts: list[bytes]) -> Iterator[memoryview]:
    """Each text without its white space. For many, this is twice as fast as `bytes.translate`."""
    cells = np.frombuffer(b"".join(texts), np.uint8)
    kept, ends = np.empty_like(cells), np.cumsum([len(text) for text in texts], dtype=np.int64)
    kept_ends, size = np.zeros_like(ends), 0
    for start in range(0, len(cells), _BLOCK_BYTES):
        block = cells[start : start + _BLOCK_BYTES]
        is_kept = functools.reduce(operator.iand, (block != space for space in _WHITE_SPACE))
        places = np.flatnonzero(is_kept)
        within = slice(*ends.searchsorted([start, start + len(block)], "right"))
        kept_ends[within] = size + places.searchsorted(ends[within] - start)
        # No place needs wrapping, but in its default mode NumPy would copy through a buffer.
        block.take(places, out=kept[size : size + len(places)], mode="wrap")
        size += len(places)
    return (kept.data[low:high] for low, high in itertools.pairwise([0, *kept_ends.tolist()]))


def _words(chat: Chat) -> Iterator[str]:
    for message in chat.messages:
        yield message.get("reasoning_content") or ""
        yield message["content"]
        for call in message.get("tool_calls", ()):
            # Once through JSON, so that all keys are text and can be sorted.
            function = json.loads(json.dumps(call["function"], default=str, skipkeys=True))
            yield json.dumps(function, sort_keys=True)


def _hash(data: bytes | memoryview) -> bytes:
    return hashlib.sha256(data).digest()[:HASH_BYTES]
