"""The hashes by which a record is known again, in its own table and in another."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from calibfeed_server.pipeline.items import MARKS, Chat, Tokens, Waveform
from calibfeed_server.pipeline.samples import Samples
from calibfeed_server.store.record_hashes import HASH_BYTES, Hashes
from calibfeed_server.store.row_blocks import Counts, Lists, Values

_TOKENS = b"\xff"  # No text starts so.
_WHITE_SPACE = b" \t\r\n"


def record_hashes(
    file: str, index: int, content: str | Chat | Tokens, prompt: Chat | None
) -> bytes:
    """Hashes a record's position, its content, and the part of that which gives its row.

    `file` stands for the file's bytes. `prompt` is that part, if it is not the whole.
    """
    whole = _content_hash(content)
    position = _hash(f"{file} {index}".encode(errors="surrogatepass"))
    return position + whole + (whole if prompt is None else _content_hash(prompt))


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
    if any(getattr(own, "packed", None) is not None for own in set(samples.about.tolist())):
        tensors = (getattr(own, "packed", None) for own in samples.about)
        data = (
            ids if own is None else b"".join([ids, own.data])
            for ids, own in zip(data, tensors, strict=True)
        )
    return _digests(data)[:, :2].copy().view("V16")[:, 0]


def _bytes_of(lists: Lists) -> Iterator[memoryview]:
    data, ends = lists.values.view(np.uint8).data, (np.cumsum(lists.lengths) * 4).tolist()
    return (data[low:high] for low, high in zip([0, *ends], ends, strict=False))


def _digests(data: Iterable[Any]) -> Hashes:
    """The SHA-256 of each, as a row of four numbers."""
    joined = b"".join([hashlib.sha256(each).digest() for each in data])
    return np.frombuffer(joined, "<u8").reshape(-1, 4)


def with_attachment(hashes: bytes, data: bytes | Waveform) -> bytes:
    """A record's hashes, with one more image or clip as a part of its content."""
    own = _hash(data if isinstance(data, bytes) else np.array(data.samples, "<f4").tobytes())
    position, *contents = (hashes[at : at + HASH_BYTES] for at in range(0, len(hashes), HASH_BYTES))
    return position + b"".join(_hash(content + own) for content in contents)


def _content_hash(content: str | Chat | Tokens) -> bytes:
    """Hashes the content before any template or cut, and without white space or roles.

    So a question and its answer are the same record as a chat, as two columns and as one text.
    """
    if isinstance(content, Tokens):
        return _hash(_TOKENS + content.ids.tobytes())
    words = content if isinstance(content, str) else "".join(_words(content))
    for mark in MARKS.values():
        words = words.replace(mark, "")
    return _hash(words.encode(errors="surrogatepass").translate(None, _WHITE_SPACE))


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
