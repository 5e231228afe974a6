"""What a table's rows hold beside their tokens, and whether that can be batched and will fit."""

import dataclasses
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.plurals import counted
from calibfeed.contract.recipe import Recipe
from calibfeed.contract.wire.combining import NO_TOKENS, Rule
from calibfeed.contract.wire.packed import decode_row
from calibfeed_server.pipeline.items import Sample
from calibfeed_server.pipeline.media.batching import Batching
from calibfeed_server.pipeline.tokenizer.processor import Processor
from calibfeed_server.pipeline.tokenizer.templates import ChatTemplate
from calibfeed_server.runtime.settings import Settings

# The first rows may be unusually large, so the forecast counts on so many more that are empty.
_DOUBT_ROWS = 4


class MediaCounter:
    def __init__(
        self, processor: Processor, template: ChatTemplate, recipe: Recipe, settings: Settings
    ) -> None:
        self._processor, self._template, self._recipe = processor, template, recipe
        self._settings = settings
        self._marker_ids = template.tokenizer.reference.convert_tokens_to_ids(
            [*processor.markers.values()]
        )
        self._names: dict[str, None] = {}
        self._kinds: set[str] = set()
        self._rows: Counter[int] = Counter()
        self._bytes: Counter[int] = Counter()
        self._first_text: str | None = None
        self._first_stray: str | None = None
        self._wordless: dict[bool, str] = {}  # The first row with tokens, and the first without.

    def count(self, source: int, sample: Sample, expected_rows: Callable[[], int]) -> None:
        self._rows[source] += 1
        if sample.packed is None:
            self._first_text = self._first_text or sample.origin.where
            if not self._first_stray and np.isin(sample.ids, self._marker_ids).any():
                self._first_stray = sample.origin.where
        else:
            self._kinds.update(sample.origin.kinds)
            self._wordless.setdefault(sample.origin.wordless, sample.origin.where)
            self._names |= dict.fromkeys(decode_row(sample.packed))
            self._bytes[source] += sample.packed.nbytes
            self._forecast(source, expected_rows())
        if self._kinds and self._first_stray:
            raise InvalidRequest(
                f"{self._first_stray} has the processor's placeholder token but no image or audio, "
                "and the model would fail on a batch with it. Give it its media, or remove it."
            )

    def _forecast(self, source: int, expected_rows: int) -> None:
        rows, size = self._rows[source], self._bytes[source]
        to_come = max(expected_rows - rows, 0) * size // (rows + _DOUBT_ROWS)
        for limit in ("max_table_bytes", "cache_size"):
            if self._bytes.total() + to_come > getattr(self._settings, limit):
                what = (
                    f"At {size // rows:,} bytes a row, which processor_kwargs may lessen, a table "
                    f"with {counted(max(expected_rows, rows), 'such row')}"
                )
                raise self._settings.exceeded(limit, what)

    def model(self) -> dict[str, Any]:
        """What a loader needs to know of the tensors. Nothing, for a table of text."""
        if not self._kinds:
            return {}
        name, rules, left = self._batching()
        if self._first_text and name != "input_ids":
            raise InvalidRequest(
                f"{self._first_text} is text alone, and this speech model needs audio in every "
                "row. Leave out the rows without it."
            )
        if len(self._wordless) > 1:
            raise InvalidRequest(
                f"{self._wordless[False]} has a transcript and {self._wordless[True]} has none, "
                "so they cannot share a batch. Prepare them as two tables."
            )
        name = NO_TOKENS if True in self._wordless else name
        # A tensor without a rule cannot be batched.
        tensors = self._names | {key: dataclasses.asdict(rule) for key, rule in rules.items()}
        side = "left" if left else "right"
        return {"tokens_name": name, "tensors": tensors, "padding_side": side}

    def _batching(self) -> tuple[str, dict[str, Rule], bool]:
        """The tokens' name, the tensors' rules, and whether rows are padded on the left.

        Finding them costs as much as several records, so they are kept for later builds.
        """
        recipe, with_text = self._recipe, self._first_text is not None
        options = (recipe.processor_kwargs, recipe.chat_template, recipe.template_kwargs)
        key = repr((options, sorted(self._kinds), with_text))
        known = self._processor.batchings
        if key not in known:
            batching = Batching(self._processor, self._template, recipe.processor_kwargs or {})
            name, rules = batching.find(self._kinds, with_text=with_text)
            known[key] = name, rules, batching.left
        return known[key]
