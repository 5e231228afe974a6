"""A text file as UTF-8, however it was saved."""

import codecs
import contextlib
import copy
import functools
import itertools
import math
import re
import uuid
from collections.abc import Generator, Iterable, Iterator
from typing import Literal

from cachetools import LRUCache

from calibfeed.contract.errors import InvalidRequest
from calibfeed_server.sources.formats import compression
from calibfeed_server.sources.formats.base import BadRecord, Reading
from calibfeed_server.sources.notes import Notes
from calibfeed_server.sources.shard import Shard

_MARKS = (
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)

# What cannot be decoded becomes a byte that is never UTF-8, so that only its record is bad.
_SPOIL = "calibfeed.spoil"
codecs.register_error(_SPOIL, lambda error: ("\ud800", getattr(error, "end", 0)))

_SAMPLE_BYTES = 64 * 1024
# Other code pages, read as Windows-1252, give runs of accented letters, or signs within words.
_NOT_WESTERN = re.compile(rb"[\xc0-\xff]{4}|[a-z]\xb9|[a-z][\xb3\xbf][a-z]")

# What the bytes of a file that is not all UTF-8 turn out to be.
_CodePage = Literal["utf-8", "cp1252", "unclear"]
# Finding out may take a pass over the file, and each chunk has its own copy of a `Text`.
_code_pages: LRUCache[uuid.UUID, _CodePage] = LRUCache(1024)


class Text:
    """One file's text, with compression, encoding and byte-order mark undone."""

    def __init__(self, shard: Shard, reading: Reading) -> None:
        raw_head = compression.head(shard, reading.settings)
        self._shard = shard
        self._reading = reading
        self._mark, self._encoding = _encoding(raw_head, reading.source.encoding)
        self._guessed = not self._mark and not reading.source.encoding
        head = next(self._recoded([raw_head[len(self._mark) :]]))
        # Old Macs, and Excel's "CSV (Macintosh)", end lines with a carriage return alone.
        self._returns = head.count(b"\r") > 2 * head.count(b"\r\n") + head.count(b"\n") // 2
        self.head_is_all = len(raw_head) < compression.HEAD_BYTES
        self.expansion = 1.0  # Bytes for each stored one, in what was last read.
        self._recoding = len(head) / max(len(raw_head), 1)  # UTF-16 becomes about half as long.
        self._key = uuid.uuid4()

    def detached(self, shard: Shard, reading: Reading) -> "Text":
        """A copy for a reader's own copy."""
        other = copy.copy(self)
        other._shard, other._reading = shard, reading
        return other

    @property
    def notes(self) -> Notes:
        return self._reading.notes

    def head(self) -> bytes:
        """The first chunk. It is read afresh, as a folder may have too many files to keep each."""
        with contextlib.closing(self.chunks()) as chunks:
            return next(chunks, b"")

    @functools.cached_property
    def offset_in_file(self) -> int | None:
        """Where the text starts, if the local file holds it byte for byte."""
        plain = self._encoding == "utf-8" and not self._returns
        if plain and self._shard.path and not compression.codec_of(self._shard):
            return len(self._mark)
        return None

    def chunks(self) -> Generator[bytes, None, None]:
        raw = compression.chunks(self._shard, self._reading.settings, self._note_expansion)
        with contextlib.closing(raw):
            first = next(raw, b"")[len(self._mark) :]
            for chunk in self._recoded(itertools.chain([first], raw)):
                if chunk:
                    yield chunk.replace(b"\r", b"\n") if self._returns else chunk

    def _note_expansion(self, ratio: float) -> None:
        self.expansion = ratio * self._recoding

    def decode(self, data: bytes) -> str:
        """The text of one record."""
        try:
            return data.decode()
        except UnicodeDecodeError:
            if self._code_page == "unclear":
                raise InvalidRequest(
                    f"{self._shard.name} is not UTF-8, and its code page is not clear. Pass "
                    "encoding=, such as 'cp1252' (Western), 'cp1250' (Central European), 'cp1251' "
                    "(Cyrillic), 'mac_roman', 'gb18030' or 'shift_jis'."
                ) from None
            if self._code_page == "cp1252":
                self.notes.read_as_cp1252[self._shard.name] = None
                self._reading.note(f"{self._shard.name} is not UTF-8 and was read as Windows-1252.")
                with contextlib.suppress(UnicodeDecodeError):
                    return data.decode("cp1252")
        raise BadRecord(
            f"the bytes are not valid {self._encoding.upper()}; if the file has another "
            "encoding, pass encoding="
        )

    def settle(self, records: Iterable[bytes]) -> None:
        """Looks at the file now, if `decode` would have to for one of these records."""
        try:
            for data in records:
                data.decode()
        except UnicodeDecodeError:
            _ = self._code_page

    @functools.cached_property
    def _code_page(self) -> _CodePage:
        """It is asked only once a record is not UTF-8."""
        if not (self._guessed and self._encoding == "utf-8" and self._shard.path):
            return "utf-8"
        if self._key not in _code_pages:
            _code_pages[self._key] = self._guess_code_page()
        return _code_pages[self._key]

    def _guess_code_page(self) -> _CodePage:
        """Whether this is Windows-1252, or UTF-8 with stray bytes.

        The sample is the file's first words that are not ASCII, wherever they lie, so that every
        record gets the same answer.
        """
        sample = b""
        for chunk in itertools.filterfalse(bytes.isascii, self.chunks()):
            sample += b" ".join([b"", *itertools.filterfalse(bytes.isascii, chunk.split())])
            if len(sample) > _SAMPLE_BYTES:
                break
        valid = len(sample.decode(errors="ignore").encode())
        in_utf8 = valid - len(sample.decode("ascii", "ignore"))
        if in_utf8 > len(sample) - valid:
            return "utf-8"
        from charset_normalizer import from_bytes

        # The library's usual threshold alone would refuse Finnish, and short French.
        threshold = 0.2 if _NOT_WESTERN.search(sample) else math.inf
        if in_utf8 or not from_bytes(
            sample, threshold=threshold, cp_isolation=["cp1252"], enable_fallback=False
        ):
            return "unclear"
        return "cp1252"

    def _recoded(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        if self._encoding == "utf-8":
            yield from chunks
            return
        decoder = codecs.getincrementaldecoder(self._encoding)(_SPOIL)
        try:
            for chunk in chunks:
                yield decoder.decode(chunk).encode(errors="surrogatepass")
            yield decoder.decode(b"", final=True).encode(errors="surrogatepass")
        except UnicodeError:
            raise InvalidRequest(
                f"{self._shard.name} is not {self._encoding}. Check encoding=."
            ) from None


def _encoding(head: bytes, given: str | None) -> tuple[bytes, str]:
    """The byte-order mark, and the encoding. A mark is proof, so it goes before `given`."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return mark, encoding
    name = codecs.lookup(given).name if given else None
    if name not in (None, "utf-16", "utf-32"):
        return b"", str(name).removesuffix("-sig")
    even, odd = head[0::2].count(0), head[1::2].count(0)
    order = "be" if even > odd else "le"
    if name:
        return b"", f"{name}-{order}"
    # Without a mark, UTF-16 shows as a zero byte beside each line break or ASCII character.
    breaks = head.count(b"\n")
    wide_breaks = head.count(b"\0\n" if order == "be" else b"\n\0")
    if max(even, odd) > len(head) // 8 or (wide_breaks > 1 and 4 * wide_breaks > breaks):
        return b"", f"utf-{32 if min(even, odd) > len(head) // 5 else 16}-{order}"
    return b"", "utf-8"
