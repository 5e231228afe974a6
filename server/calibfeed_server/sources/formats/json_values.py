"""One JSON record, within the limit on nesting."""

import contextlib
import gc
import json
from typing import Any

import msgspec

from calibfeed.contract.errors import LimitExceeded
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.sources.formats.base import BadRecord

# Not strict: a tab typed inside a string can mean only one thing.
DECODER = json.JSONDecoder(strict=False)
_NESTING = {dict, list}


class _OnlyText(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    text: str


_decode_text = msgspec.json.Decoder(_OnlyText).decode


def only_texts(records: list[bytes], settings: Settings) -> list[str] | None:
    """Each record's `text`, read straight from its bytes.

    Returns None if any record has another column, is too large, or is not strict JSON.
    """
    if max(map(len, records), default=0) <= settings.max_record_bytes:
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            return [_decode_text(record).text for record in records]
    return None


def parse_strict(data: bytes, settings: Settings) -> Any:
    """A record straight from its bytes. None, also for a null, leaves it to `parse_json`."""
    try:
        value = msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    return None if _is_deeper(value, settings.max_nesting) else value


def parse_json(text: str, where: str, settings: Settings) -> Any:
    try:
        value = _decode(text)
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        raise BadRecord(f"not valid JSON ({cause} at column {error.colno})") from None
    except ValueError:
        raise BadRecord("a number has too many digits") from None
    except RecursionError:
        raise too_deep(where, settings) from None
    if _is_deeper(value, settings.max_nesting):
        raise too_deep(where, settings)
    return value


def _decode(text: str) -> Any:
    """msgspec is twice as fast. What it refuses, such as NaN, `json` reads or explains."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeEncodeError):
        return DECODER.decode(text)


def too_deep(where: str, settings: Settings) -> LimitExceeded:
    return settings.exceeded("max_nesting", f"The nesting of {where}")


def _is_deeper(value: Any, most: int) -> bool:
    """Whether a list or object lies within `most` others."""
    level = [value]
    for _ in range(most):
        if not (level := gc.get_referents(*level)):  # What the lists and objects among them hold.
            return False
    return not _NESTING.isdisjoint(map(type, level))
