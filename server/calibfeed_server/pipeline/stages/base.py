"""What a stage is: one step on the way from a source's records to its rows."""

import abc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from calibfeed.contract.errors import CalibfeedError
from calibfeed.contract.recipe import Recipe, Source
from calibfeed_server.pipeline.items import BadRecord, Dropped, bad_row
from calibfeed_server.pipeline.records.forms.base import Survey
from calibfeed_server.pipeline.samples import Fitted, Samples
from calibfeed_server.pipeline.tokenizer.encoder import TextEncoder
from calibfeed_server.pipeline.tokenizer.loaded import Tokenizer
from calibfeed_server.pipeline.tokenizer.templates import ChatTemplate
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.sources.records import RecordStream, SourceFiles
from calibfeed_server.store.record_hashes import RecordSet


@dataclass(frozen=True)
class Context:
    """All that the stages of one source know. The plan settles it before the first chunk."""

    recipe: Recipe
    settings: Settings
    tokenizer: Tokenizer
    template: ChatTemplate
    encoder: TextEncoder
    excluded: RecordSet
    seen: set[bytes]  # For the fold alone: the digests of all sources' samples so far.
    source: Source
    stream: SourceFiles
    fit: str
    survey: Survey
    skip: int  # Rows to leave out first.
    count: int | None  # Rows to give after those. None is all.


class Stage:
    """One step of a source's records. Its base class says where it runs, and on what."""

    def __init__(self, context: Context) -> None:
        self.context = context


class MapStage(Stage, abc.ABC):
    """A step of the map that gives one item for each of a chunk's, whatever came before it."""

    @abc.abstractmethod
    def apply(self, item: Any) -> Any:
        """What becomes of one item. To leave it out, return a `Dropped` or raise `BadRecord`."""

    def __call__(self, items: Iterator[Any]) -> Iterator[Any]:
        for item in items:
            try:
                result = item if isinstance(item, Dropped) else self.apply(item)
            except BadRecord as problem:
                result = bad_row(getattr(item, "origin", item).where, problem)
            except CalibfeedError as error:
                result = Dropped("failed", error=error)
            yield result


class ArrayStage(Stage, abc.ABC):
    """A step of the map that works on all of a chunk's samples at once."""

    @abc.abstractmethod
    def apply(self, samples: Samples) -> Samples:
        """What becomes of each record, whatever the others are. To leave some out, use `drop`."""


class FoldStage(Stage):
    """A step of the fold: it sees all of a source's records in order, and may remember them."""

    def apply(self, samples: Samples) -> Samples:
        """What becomes of the next records. The table may need only the first few of them."""
        return samples

    def remember(self, samples: Samples) -> None:
        """Is given those of its results that were taken. `apply` will get the others again."""


class RowRules:
    """How a `compat` may change the way from records to rows."""

    def fit(self, recipe: Recipe, source: Source) -> str:
        return recipe.fit

    def records(self, stream: RecordStream, context: Context) -> RecordStream:
        """What the plan cuts into chunks, for a source without `join`."""
        return stream

    def stages(self, usual: Sequence[type[Stage]], source: Source) -> Sequence[type[Stage]]:
        return usual

    def judge(self, rows: Fitted) -> Fitted:
        """May `reject` some of the rows."""
        return rows
