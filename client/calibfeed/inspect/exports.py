"""Saves the files that a server makes of a table, so the client needs no library for them."""

import contextlib
import itertools
import os
from collections.abc import Iterable
from pathlib import Path

from calibfeed.contract.errors import CalibfeedError, InvalidRequest
from calibfeed.contract.formats import EXPORTS, check_export_format
from calibfeed.contract.options import flag
from calibfeed.inspect.output_files import written_aside
from calibfeed.loading.feed import Feed
from calibfeed.v1 import rows_pb2

_BY_ENDING = {format.endings[0]: name for name, format in EXPORTS.items()}


def export_format(path: object, format: str | None) -> str:
    if not isinstance(path, (str, os.PathLike)) or str(path) in ("", "-") or "\0" in str(path):
        raise InvalidRequest(f"An export needs the path of a file or folder, not {path!r:.80}.")
    if "://" in str(path):
        raise InvalidRequest(f"An export goes to a file or folder of this machine, not {path}.")
    if format is not None:
        return str(check_export_format("format", format))
    ending = "" if os.fspath(path).endswith("/") else Path(path).suffix.lower()
    if ending not in _BY_ENDING:
        raise InvalidRequest(
            f"The ending of {path} names no format. Use {', '.join(filter(None, _BY_ENDING))}, or "
            "none for a `datasets` folder; or pass --format (format=): "
            f"{', '.join(EXPORTS)}."
        )
    return _BY_ENDING[ending]


def export_paths(path: str | os.PathLike[str], format: str) -> list[str]:
    """What an export writes. Files with one stem are named by that stem, or by either of them."""
    if not (endings := EXPORTS[format].beside):
        return [os.fspath(path)]
    stem, ending = os.path.splitext(path)
    return [(stem if ending.lower() in endings else os.fspath(path)) + each for each in endings]


def export_table(
    feed: Feed, path: str | os.PathLike[str], format: str | None, overwrite: bool
) -> None:
    format = export_format(path, format)
    kind, overwrite = EXPORTS[format], flag("overwrite", overwrite)
    request = rows_pb2.ExportRequest(dataset_id=feed.id, digest=feed.digest, format=format)
    with contextlib.ExitStack() as stack:
        # An index takes its place last, since readers find an export by it.
        drafts = [
            stack.enter_context(written_aside(each, overwrite=overwrite, names=kind.files or None))
            for each in reversed(export_paths(path, format))
        ][::-1]
        if kind.files:
            drafts[0].mkdir()
            drafts = [drafts[0] / name for name in kind.files]
        places = dict(zip(kind.parts, drafts, strict=True))
        feed.read("Export", request, lambda call: _save(call, places))


def _save(responses: Iterable[rows_pb2.ExportResponse], places: dict[str, Path]) -> None:
    for name, run in itertools.groupby(responses, lambda response: response.name):
        if name not in places:
            raise CalibfeedError(
                f"The server sent the unknown file {name!r:.80}. Upgrade calibfeed."
            )
        with places[name].open("wb") as file:
            file.writelines(response.data for response in run)
