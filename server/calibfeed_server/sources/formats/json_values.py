"""One JSON record, within the limit on nesting."""

import contextlib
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
    if type(value) is dict and _NESTING.isdisjoint(map(type, value.values())):
        return value  # Counting the brackets in a long text takes almost half as long as parsing.
    brackets = text.count("[") + text.count("{")
    if brackets > settings.max_nesting and _is_deeper(value, settings.max_nesting):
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
    level = [value]
    for _ in range(most + 1):
        nested = [item for item in level if isinstance(item, (dict, list))]
        if not nested:
            return False
        level = [x for item in nested for x in (item.values() if isinstance(item, dict) else item)]
    return True
