"""A batch of tokens gains its rows' other tensors, as their processor or tokenizer batches them."""

from dataclasses import replace
from typing import Any

import numpy as np

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.wire.blocks import Tensor
from calibfeed.contract.wire.combining import NO_TOKENS, Rule, combine
from calibfeed.contract.wire.packed import PACKED, Array, Empty, decode_row
from calibfeed.loading.options import LoaderOptions

IGNORED_LABEL = -100


class MediaCollator:
    def __init__(self, options: LoaderOptions, model: dict[str, Any], left: bool) -> None:
        if options.collate != "pad":
            raise InvalidRequest(
                f"collate={options.collate!r} would part the rows' tokens from their "
                f"{', '.join(model['tensors'])}. Leave it out for this data set."
            )
        self._tokens_name: str = model["tokens_name"]
        self._rules = {name: Rule(**rule) for name, rule in model["tensors"].items() if rule}
        self._left, self._pad_to = left, options.pad_to
        self._for_loss = "labels" in options.extra_columns
        of_tokens = options.pad_to or {"labels", "position_ids"} & {*options.extra_columns}
        if self._tokens_name == NO_TOKENS and of_tokens:
            raise InvalidRequest(
                "This table's model takes no tokens, so pad_to, labels and position_ids do not "
                "apply. Leave them out."
            )
        if options.batch_size > 1 and (unknown := model["tensors"].keys() - self._rules.keys()):
            raise InvalidRequest(
                f"This processor batches {', '.join(sorted(unknown))} in a way that calibfeed "
                "cannot repeat exactly for these rows. Use batch_size=1."
            )

    def complete(
        self,
        batch: dict[str, Array],
        sent: dict[str, Tensor],
        rows: slice,
        lengths: list[int],
        empty: Empty,
    ) -> dict[str, Array]:
        if self._tokens_name != "input_ids":  # A speech model takes its transcript as labels.
            del batch["attention_mask"]
            batch.setdefault(self._tokens_name, batch.pop("input_ids"))
            batch.pop(NO_TOKENS, None)
        packed = sent[PACKED]
        sizes = packed.row_lengths
        ends = np.cumsum(sizes)[rows]
        own = [
            decode_row(packed.values[end - size : end])
            for end, size in zip(ends, sizes[rows], strict=True)
        ]
        for name in dict.fromkeys([*self._rules, *(name for row in own for name in row)]):
            rule = self._rules.get(name, Rule("concatenate"))  # Without one, the row is alone.
            parts = [row.get(name) for row in own]
            for_loss = rule.kind == "target" and self._for_loss
            rule = replace(rule, padding=IGNORED_LABEL) if for_loss else rule
            if (tensor := combine(name, rule, parts, lengths, self._left, empty)) is None:
                continue
            if self._pad_to and rule.of_tokens:
                tensor = self._widened(tensor, self._pad_to, rule.padding or 0)
            if for_loss:
                tensor[sent["is_repeat"].values[rows]] = IGNORED_LABEL
                batch[name] = tensor
            batch.setdefault(name, tensor)
        return batch

    def _widened(self, tensor: Array, width: int, padding: float) -> Array:
        spare = width - tensor.shape[1]
        sides = [(0, 0), (spare, 0) if self._left else (0, spare), *[(0, 0)] * (tensor.ndim - 2)]
        return np.pad(tensor, sides, constant_values=padding)
