"""What sources hand to the pipeline."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class Record:
    file: int  # Index into `RecordStream.files`.
    index: int  # Position among that file's records, from 0.
    where: str  # For messages: "chats.jsonl line 7".
    value: Any  # Usually a string or a dict; None if there is a problem.
    problem: str | None = None  # Why the record could not be read. It is then a bad row.


@dataclass
class RecordStream:
    """One source's records in sample order, read no further than they are consumed."""

    records: Iterator[Record]
    files: list[str]
    sampling: str  # For the report: how the order was drawn.
    notes: list[str] = field(default_factory=list)  # For the report; may grow during reading.
