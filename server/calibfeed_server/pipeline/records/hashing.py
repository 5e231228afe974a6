"""The hashes by which a record is known again, in its own table and in another."""

import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from calibfeed_server.pipeline.items import MARKS, Chat, Ids, Tokens, Waveform
from calibfeed_server.pipeline.samples import Samples
from calibfeed_server.store.record_hashes import HASH_BYTES, Hashes
from calibfeed_server.store.row_blocks import Counts, Lists, Values

_TOKENS = b"\xff"  # No text starts so.
_WHITE_SPACE = b" \t\r\n"


def record_hashes(
    file: str, index: int, content: str | Chat | Tokens, prompt: Chat | None
) -> Callable[[], bytes]:
    """A function that hashes a record's position, its content, and the part that gives its row.

    `file` stands for the file's bytes. `prompt` is that part, if it is not the whole. Hashing costs
    a third of what encoding does, so it waits until the record is known not to be dropped.
    """
    part = None if prompt is None else _hashed_part(prompt)
    return functools.partial(_hashes, f"{file} {index}", _hashed_part(content), part)


def _hashes(position: str, content: str | Ids, prompt: str | Ids | None) -> bytes:
    whole = _content_hash(content)
    part = whole if prompt is None else _content_hash(prompt)
    return _hash(position.encode(errors="surrogatepass")) + whole + part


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
    if tensors := _tensors(samples):
        data = map(b"".join, zip(data, tensors, strict=True))
    return _digests(data)[:, :2].copy().view("V16")[:, 0]


def sample_checksums(samples: Samples) -> Hashes:
    """Like `sample_digests`, far faster, and only good enough to estimate a share of duplicates."""
    tokens = _bytes_of(Lists(samples.flat(samples.ids), samples.sizes))
    checks = np.fromiter(map(xxhash.xxh3_64_intdigest, tokens), np.uint64, len(samples))
    for at, tensors in enumerate(_tensors(samples)):
        if len(tensors):
            checks[at] = xxhash.xxh3_64_intdigest(tensors, int(checks[at]))
    return checks


def _tensors(samples: Samples) -> list[Any]:
    """The bytes of each record's tensors, or nothing if none has any."""
    if all(getattr(own, "packed", None) is None for own in set(samples.about.tolist())):
        return []
    packed = (getattr(own, "packed", None) for own in samples.about)
    return [b"" if own is None else own.data for own in packed]


def _bytes_of(lists: Lists) -> Iterator[memoryview]:
    data, ends = lists.values.view(np.uint8).data, (np.cumsum(lists.lengths) * 4).tolist()
    return (data[low:high] for low, high in zip([0, *ends], ends, strict=False))


def _digests(data: Iterable[Any]) -> Hashes:
    """The SHA-256 of each, as a row of four numbers."""
    joined = b"".join([hashlib.sha256(each).digest() for each in data])
    return np.frombuffer(joined, "<u8").reshape(-1, 4)


def with_attachment(before: Callable[[], bytes], data: bytes | Waveform) -> Callable[[], bytes]:
    """A record's hashes, with one more image or clip as a part of its content."""
    own = _hash(data if isinstance(data, bytes) else np.array(data.samples, "<f4").tobytes())
    hashes = before()
    position, *contents = (hashes[at : at + HASH_BYTES] for at in range(0, len(hashes), HASH_BYTES))
    return functools.partial(bytes, position + b"".join(_hash(each + own) for each in contents))


def _hashed_part(content: str | Chat | Tokens) -> str | Ids:
    """The content before any template or cut, and without roles.

    So a question and its answer are the same record as a chat, as two columns and as one text.
    """
    if isinstance(content, Tokens):
        return content.ids
    return content if isinstance(content, str) else "".join(_words(content))


def _content_hash(content: str | Ids) -> bytes:
    """Hashes tokens, or text without its white space and the marks of media."""
    if not isinstance(content, str):
        return _hash(_TOKENS + content.tobytes())
    if MARKS["image"][0] in content:  # Every mark starts with this character.
        for mark in MARKS.values():
            content = content.replace(mark, "")
    return _hash(content.encode(errors="surrogatepass").translate(None, _WHITE_SPACE))


def _words(chat: Chat) -> Iterator[str]:
    for message in chat.messages:
        yield message.get("reasoning_content") or ""
        yield message["content"]
        for call in message.get("tool_calls", ()):
            # Once through JSON, so that all keys are text and can be sorted.
            function = json.loads(json.dumps(call["function"], default=str, skipkeys=True))
            yield json.dumps(function, sort_keys=True)


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:HASH_BYTES]
