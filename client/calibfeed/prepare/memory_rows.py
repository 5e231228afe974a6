"""Rows in memory as JSON Lines, written one at a time. Equal rows give equal bytes."""

import base64
import dataclasses
import datetime
import decimal
import io
import json
import math
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping, Set
from pathlib import Path
from typing import Any

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.media_files import media_kind
from calibfeed.contract.structs import own_keys

_BATCH_ROWS = 256


def write_rows(rows: Any, path: Path) -> None:
    with path.open("w", encoding="ascii", newline="\n") as file:
        for number, row in enumerate(visible_rows(rows)):
            file.write(json_line(row, number) + "\n")


def visible_rows(rows: Any) -> Iterable[Any]:
    kinds = {(kind.__module__.split(".")[0], kind.__name__) for kind in type(rows).__mro__}
    if ("datasets", "Dataset") in kinds:
        return _dataset_rows(rows)
    if ("datasets", "IterableDataset") in kinds:
        raise InvalidRequest(
            "A streaming data set may never end. Pass its Hub id, or a part of it: "
            "Source(rows=list(dataset.take(10_000)))."
        )
    if isinstance(rows, Mapping):
        raise InvalidRequest(
            f"The data set has the splits {', '.join(map(str, rows))}. Pass one of them, as in "
            f"dataset[{str(next(iter(rows), 'train'))!r}]."
        )
    if isinstance(rows, Set):
        raise InvalidRequest("A set has another order in each process. Pass sorted(rows).")
    # Iterating over a data frame would give its column names.
    if ("pandas", "DataFrame") in kinds:
        return (dict(zip(rows.columns, row, strict=True)) for row in rows.itertuples(index=False))
    return rows  # type: ignore[no-any-return]


def _dataset_rows(dataset: Any) -> Iterator[dict[str, Any]]:
    shown = dataset.format
    if shown["type"] != "custom":
        dataset = dataset.with_format(None, shown["columns"], shown["output_all_columns"])
        for name, feature in dataset.features.items():
            # Images and audio travel as the bytes that are stored.
            if (stored := _undecoded(feature)) != feature:
                dataset = dataset.cast_column(name, stored)
    media = {name for name, feature in (dataset.features or {}).items() if _is_media(feature)}
    # A transform may return anything, so the stored types say nothing of its values.
    stored_types = {field.name: field.type for field in dataset.features.arrow_schema}
    types = {} if shown["type"] == "custom" else stored_types
    for batch in dataset.iter(1 if media else _BATCH_ROWS):
        batch |= {name: _with_bytes(batch[name]) for name in media & batch.keys()}
        kinds = list(map(types.get, batch))
        for values in zip(*batch.values(), strict=True):
            yield dict(zip(batch, map(_as_before_arrow, values, kinds), strict=True))


def _undecoded(feature: Any) -> Any:
    if isinstance(feature, dict):
        return {key: _undecoded(inner) for key, inner in feature.items()}
    if isinstance(feature, list):
        return list(map(_undecoded, feature))
    if hasattr(feature, "feature"):
        return dataclasses.replace(feature, feature=_undecoded(feature.feature))
    return dataclasses.replace(feature, decode=False) if _is_media(feature) else feature


def _is_media(feature: Any) -> bool:
    """Whether a feature of `datasets` is or holds an image, a clip or the like."""
    if isinstance(feature, (dict, list)):
        return any(map(_is_media, feature.values() if isinstance(feature, dict) else feature))
    if hasattr(feature, "feature"):
        return _is_media(feature.feature)
    return type(feature).__name__ in ("Image", "Audio", "Video", "Pdf")


def _with_bytes(value: Any) -> Any:
    """Puts the bytes of media in place of their paths, which is all that a data set may store."""
    if isinstance(value, list):
        return list(map(_with_bytes, value))
    if not isinstance(value, dict):
        return value
    if value.keys() == {"bytes", "path"} and value["bytes"] is None and value["path"]:
        data = _media_bytes(Path(value["path"]))
        return value if data is None else {"bytes": data}
    return {key: _with_bytes(item) for key, item in value.items()}


def _media_bytes(path: Path) -> bytes | None:
    return path.read_bytes() if media_kind(path.name) and os.path.isfile(path) else None


def _image_bytes(image: Any) -> bytes:
    """Encodes a PIL image as it is in memory, which may no longer be as in its file."""
    file = io.BytesIO()
    if image.mode in ("I", "F"):  # Converting would clip them. The server says what to do.
        image.save(file, "TIFF")
        return file.getvalue()
    if image.mode not in ("1", "L", "LA", "I;16", "P", "RGB", "RGBA"):
        image = image.convert("RGB")
    image.save(file, "PNG", compress_level=1, exif=image.getexif())
    return file.getvalue()


def _as_before_arrow(value: Any, kind: Any) -> Any:
    """A value without the null keys that Arrow gave its objects. `kind` is its type, if known."""
    if getattr(kind, "extension_name", None) == "arrow.json":  # It was stored as it is.
        return value
    if isinstance(value, dict):
        kinds = {field.name: field.type for field in getattr(kind, "fields", ())}
        own = own_keys(value, [key for key in kinds if kinds[key].equals("null")])
        return {key: _as_before_arrow(item, kinds.get(key)) for key, item in own.items()}
    if isinstance(value, list):
        first = next((item for item in value if item is not None), None)
        if isinstance(first, (dict, list)):
            return [_as_before_arrow(item, getattr(kind, "value_type", None)) for item in value]
    return value


def json_line(row: Any, number: int) -> str:
    if row is None or isinstance(row, str):
        row = {"text": row}
    if not isinstance(row, Mapping):
        raise InvalidRequest(
            f"rows[{number}] is a {type(row).__name__}; a row must be a string or a dict. Write a "
            "chat as {'messages': [...]} and tokens as {'input_ids': [...]}."
        )
    try:
        try:
            return _ENCODER.encode(row)
        except ValueError:
            # pandas marks an empty cell with NaN, which JSON does not have.
            return _ENCODER.encode(_finite(row))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(
            f"rows[{number}] cannot be sent: {error}. Convert that value, or remove its column."
        ) from None


def _finite(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_finite(item) for item in value]
    return _finite(_plain(value))


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, (bytes, bytearray)):
        return "data:application/octet-stream;base64," + base64.b64encode(value).decode()
    if isinstance(value, Path) and (data := _media_bytes(value)) is not None:
        return _plain(data)
    if hasattr(value, "getexif"):
        return _plain(_image_bytes(value))
    if hasattr(value, "tolist"):
        return value.tolist()
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    if isinstance(value, (datetime.timedelta, decimal.Decimal, uuid.UUID, Path)):
        return str(value)
    raise TypeError(f"it holds a {type(value).__name__}, which is not a JSON value")


# ASCII escapes carry a lone surrogate to the server, which counts it as a bad row.
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=_plain)
