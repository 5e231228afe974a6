"""What is guessed of a source, from a fixed sample of its records."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

from calibfeed.contract.errors import CalibfeedError
from calibfeed.contract.recipe import Source
from calibfeed_server.pipeline.items import BadRecord
from calibfeed_server.pipeline.records.columns import Columns, columns_of
from calibfeed_server.pipeline.records.forms.base import Survey
from calibfeed_server.pipeline.records.forms.table import FORMS
from calibfeed_server.pipeline.records.reader import recognised
from calibfeed_server.pipeline.stages.selecting import Condition, refusal
from calibfeed_server.sources.records import RecordStream

# Guesses rest on so much of a source's start. Other numbers give other tables.
_SURVEYED_RECORDS = 1000
_SURVEYED_BYTES = 4 * 1024**2


def survey(source: Source, stream: RecordStream, vocab_size: int) -> Survey:
    """Looks at the first records as they are stored, so that the seed has no say in a guess."""
    known = Survey(vocab_size, tools_named=source.tools is not None)
    if not (source.text or source.messages):
        found = _first(source, stream, lambda columns: recognised(columns, known, FORMS.values()))
        known = dataclasses.replace(known, known_form=found and found[0])
    if path := source.tools:
        seen = _first(source, stream, lambda columns: [columns.select(path)])
        known = dataclasses.replace(known, tools_seen=bool(seen))
    return known


def _first(source: Source, stream: RecordStream, look: Callable[[Columns], Any]) -> Any:
    """The first thing that `look` finds in those of the fixed sample that the filters keep."""
    size, conditions = 0, list(map(Condition, source.filters or ()))
    with contextlib.suppress(CalibfeedError):  # The sample need not reach the fault.
        for record in itertools.islice(stream.in_order(), _SURVEYED_RECORDS):
            with contextlib.suppress(BadRecord, RecursionError):
                kept = not refusal(conditions, record.value)
                if kept and (found := look(columns_of(record.value))):
                    return found
            if (size := size + record.size) >= _SURVEYED_BYTES:
                break
    return None
