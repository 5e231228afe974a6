"""Finds out which images and clips a record has, without rendering or decoding anything."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable

from calibfeed.contract.errors import CalibfeedError
from calibfeed.contract.media_files import is_metadata
from calibfeed_server.pipeline.items import BadRecord, Chat
from calibfeed_server.pipeline.records.attachments import Attachments
from calibfeed_server.pipeline.records.columns import columns_of
from calibfeed_server.pipeline.records.forms.table import FORMS
from calibfeed_server.pipeline.records.reader import RecordReader
from calibfeed_server.pipeline.stages.base import Context
from calibfeed_server.sources.records import MediaFile, Record


def holds_media(context: Context, record: Record) -> bool:
    """Whether the processor would get an image or a clip of this record."""
    processor, files = context.tokenizer.processor, context.stream
    if processor is None or record.problem is not None:
        return False
    with contextlib.suppress(BadRecord, CalibfeedError, RecursionError):  # The map reports these.
        columns = columns_of(record.value)
        find = functools.partial(files.find_media, record.file)
        in_metadata = is_metadata(files.files[record.file])
        found = Attachments(columns, find, processor.markers, in_metadata=in_metadata)
        reader = RecordReader(context.source, context.survey, tuple(FORMS.values()))
        _, content = reader.for_processor(
            columns, has_media=bool(found.listed), wordless=processor.wordless
        )
        return bool(found.place(content.messages) if isinstance(content, Chat) else found.listed)
    return False


def carried_media(
    records: Iterable[Record], context: Context
) -> dict[tuple[int, str], MediaFile | None]:
    """What each path in these records finds, with its bytes in memory. It can be pickled."""
    carried: dict[tuple[int, str], MediaFile | None] = {}

    def find(file: int, path: str) -> MediaFile | None:
        if (found := context.stream.find_media(file, path)) is not None:
            data: bytes | CalibfeedError
            try:
                data = found.read(context.settings.max_record_bytes + 1)
            except CalibfeedError as error:
                data = error
            found = MediaFile(found.name, functools.partial(_read, data))
        carried[file, path] = found
        return found

    files = dataclasses.replace(context.stream, find_media=find)
    watched = dataclasses.replace(context, stream=files)
    for record in records:
        holds_media(watched, record)
    return carried


def _read(data: bytes | CalibfeedError, most: int) -> bytes:
    if isinstance(data, CalibfeedError):
        raise data
    return data[:most]
