"""The table that models are scored on, as sequences that a model takes one at a time."""

from __future__ import annotations

import itertools
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from calibfeed.calls import Calls
from calibfeed.client import Client
from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.recipe import Recipe
from calibfeed.dataset import AsyncDataset, Dataset

if TYPE_CHECKING:
    from torch import Tensor

_NOT_INPUTS = ("row_id", "position_ids", "loss_mask", "labels", "attention_mask")


@dataclass(frozen=True)
class Segment:
    """A row, or one record of a row in which positions restart. It is never padded."""

    row: int
    input_ids: Tensor  # Of the shape [1, tokens].
    loss_mask: Tensor | None
    media: dict[str, Tensor]  # What a processor gave beside the tokens.


class HeldOut:
    """A table, and the share of its rows that this rank scores."""

    def __init__(self, data: Any, share: tuple[int, int]) -> None:
        self.table = _as_table(data)
        model = self.table.manifest["model"]
        if model.get("tokens_name", "input_ids") != "input_ids" or "labels" in model.get(
            "tensors", ()
        ):
            raise InvalidRequest(
                "data is for an encoder-decoder model or a classifier, and only causal language "
                "models can be scored. Pass a table of text, chats or chats with images."
            )
        self.source_names = distinct_names([one["name"] for one in self.table.report["sources"]])
        self._share = share
        self._sources: dict[int, int] = {}

    def own_segments(self) -> Iterator[Segment]:
        """This rank's segments. With more shares than rows, the last shares have none."""
        dp_rank, dp_size = self._share
        if dp_rank < self.table.num_rows:
            dp_size = min(dp_size, self.table.num_rows)
            yield from self._segments(dp_rank=dp_rank, dp_size=dp_size, layout="balanced")

    def first_segment(self) -> Segment:
        """The table's first segment, which is the same on every rank."""
        return next(self._segments(dp_rank=0, dp_size=self.table.num_rows, layout="strided"))

    def sources_of(self, rows: Sequence[int]) -> list[int]:
        """The index of each row's source."""
        if len(self.source_names) == 1:
            return [0] * len(rows)
        unknown = [row for row in rows if row not in self._sources]
        self._sources |= {row.index: row.source for row in self.table.rows(unknown)}
        return [self._sources[row] for row in rows]

    def _segments(self, **share: Any) -> Iterator[Segment]:
        has_media = "tensors" in self.table.manifest["model"]
        for batch in self.table.loader(extra_columns=["row_id", "position_ids"], **share):
            shape = batch["input_ids"].shape
            starts = (batch["position_ids"][0] == 0).nonzero()[:, 0].tolist()
            for start, end in itertools.pairwise([*starts, shape[1]]):
                cut = {k: v[:, start:end] if v.shape == shape else v for k, v in batch.items()}
                ids = cut.pop("input_ids")
                media = {k: v for k, v in cut.items() if has_media and k not in _NOT_INPUTS}
                yield Segment(int(batch["row_id"]), ids, cut.get("loss_mask"), media)


def distinct_names(names: Sequence[str]) -> list[str]:
    """A short name for each source: its file's name, else its path, else that with its index."""
    short = {name: os.path.basename(name) if os.path.isabs(name) else name for name in names}
    uses = Counter(short.values())
    chosen = [short[name] if uses[short[name]] == 1 else name for name in names]
    if len(set(chosen)) == len(chosen):
        return chosen
    return [f"{name} #{index}" for index, name in enumerate(chosen)]


def _as_table(data: Any) -> Dataset:
    if isinstance(data, Dataset):
        return data
    if isinstance(data, AsyncDataset):
        return Calls(data.feed.connection, Dataset).dataset(data.id)
    if isinstance(data, Recipe):
        return Client().prepare(data)
    raise InvalidRequest(
        f"data must be a table or a Recipe, not {data!r:.80}. Pass what client.prepare(recipe) "
        "returns, and not its loader."
    )
