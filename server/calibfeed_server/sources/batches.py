"""The records of a chunk on their way to the map: found and put in order, but not yet parsed."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from calibfeed.contract.errors import CalibfeedError
from calibfeed_server.sources.records import (
    Fetch,
    NumberColumns,
    Pick,
    Positions,
    Record,
    Run,
    TextRecord,
)
from calibfeed_server.sources.vocabulary import TEXT
from calibfeed_server.store.row_blocks import Lists

_THREADS = 8


@dataclass(frozen=True)
class Batch:
    """Records of one source, as a few runs that hold nothing else. It can be pickled."""

    runs: tuple[Run, ...]
    order: Positions  # For each record, its place among those of the runs, taken one after another.

    @classmethod
    def of(cls, picks: Sequence[Pick]) -> "Batch":
        by_run: dict[Run, list[int]] = {}
        for number, (run, _) in enumerate(picks):
            by_run.setdefault(run, []).append(number)
        places = np.array([place for _, place in picks], np.int64)
        alike: dict[Hashable, list[Run]] = {}
        for run in by_run:
            alike.setdefault((type(run), run.group), []).append(run)
        gathered = tuple(
            runs[0].gather([(run, places[by_run[run]]) for run in runs]) for runs in alike.values()
        )
        numbers = [number for runs in alike.values() for run in runs for number in by_run[run]]
        return cls(gathered, np.argsort(numbers))

    def __len__(self) -> int:
        return len(self.order)

    @property
    def needs_local_files(self) -> bool:
        return any(run.needs_local_files for run in self.runs)

    def self_contained(self) -> "Batch":
        return Batch(tuple(run.self_contained() for run in self.runs), self.order)

    def loaded(self, fetch: Fetch) -> "Batch":
        """The batch with its records' bytes in memory. Remote files are read side by side."""
        if sum(run.is_remote for run in self.runs) < 2:
            return Batch(tuple(run.loaded(fetch) for run in self.runs), self.order)
        with ThreadPoolExecutor(_THREADS) as pool:
            return Batch(tuple(pool.map(lambda run: run.loaded(fetch), self.runs)), self.order)

    def records(self) -> Iterator[Record]:
        """Parses the records of a batch that is loaded. A fault is raised in its record's turn."""
        picks = [(run, place) for run in self.runs for place in range(len(run.sizes))]
        return (run.record(place) for run, place in map(picks.__getitem__, self.order.tolist()))

    def texts(self) -> list[TextRecord] | None:
        """The records of a loaded batch, if each holds nothing but a text."""
        found = []
        for run in self.runs:
            if (own := run.texts()) is None:
                return self._parsed_texts()
            found += own
        return [found[at] for at in self.order.tolist()]

    def _parsed_texts(self) -> list[TextRecord] | None:
        """Parses in order, so that no record beyond a fault can leave a note."""
        found = []
        with contextlib.suppress(CalibfeedError):
            for record in self.records():
                value = record.value
                text = value.get(TEXT) if type(value) is dict and len(value) == 1 else value
                if type(text) is not str:
                    return None
                found.append((record.file, record.index, text))
            return found
        return None

    def number_columns(self) -> NumberColumns | None:
        """The records of a loaded batch as arrays, if all have the same lists of whole numbers."""
        parts: list[NumberColumns] = []
        for run in self.runs:
            part = run.number_columns()
            if part is None or (parts and _layout(part) != _layout(parts[0])):
                return None
            parts.append(part)
        if not parts:
            return None
        files, indexes, columns = zip(*parts, strict=True)
        return NumberColumns(
            np.concatenate(files)[self.order],
            np.concatenate(indexes)[self.order],
            {
                name: Lists.joined([own[name] for own in columns]).take(self.order)
                for name in columns[0]
            },
        )


def _layout(part: NumberColumns) -> list[tuple[str, object]]:
    return [(name, column.values.dtype) for name, column in part.columns.items()]
