"""Saves the files that a server makes of a table, so the client needs no library for them."""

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


def export_table(
    feed: Feed, path: str | os.PathLike[str], format: str | None, overwrite: bool
) -> None:
    format = export_format(path, format)
    names = EXPORTS[format].files or None
    request = rows_pb2.ExportRequest(dataset_id=feed.id, digest=feed.digest, format=format)
    with written_aside(path, overwrite=flag("overwrite", overwrite), names=names) as draft:
        if names:
            draft.mkdir()
        feed.read("Export", request, lambda call: _save(call, draft, names or ("",)))


def _save(responses: Iterable[rows_pb2.ExportResponse], draft: Path, names: Iterable[str]) -> None:
    for name, run in itertools.groupby(responses, lambda response: response.name):
        if name not in names:
            raise CalibfeedError(
                f"The server sent the unknown file {name!r:.80}. Upgrade calibfeed."
            )
        with (draft / name).open("wb") as file:
            file.writelines(response.data for response in run)
