"""The stage for `text_pair=` and `target=`: the tokenizer encodes and cuts a record's texts."""

import dataclasses
from typing import Any

import numpy as np

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.recipe import Recipe
from calibfeed.contract.wire.combining import Rule
from calibfeed.contract.wire.packed import Packed, encode_row
from calibfeed_server.pipeline.items import Sample
from calibfeed_server.pipeline.stages.base import Context, MapStage
from calibfeed_server.pipeline.stages.fitting import no_room
from calibfeed_server.pipeline.tokenizer.loaded import Tokenizer


class EncodePartners(MapStage):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if context.source.has_partners and context.tokenizer.processor:
            raise InvalidRequest(
                "text_pair= and target= are for a text tokenizer, and this is a processor. Name "
                "a clip's transcript or an image's caption with text=."
            )

    def apply(self, sample: Sample) -> Sample:
        if (partners := sample.partners) is None:
            return sample
        inputs, lost = self._encoded(text=partners.text, text_pair=partners.text_pair)
        tensors = {}
        if partners.text_pair is not None and "token_type_ids" in inputs:
            tensors["token_type_ids"] = inputs["token_type_ids"]
        if partners.target is not None:
            outputs, lost_labels = self._encoded(text_target=partners.target)
            tensors["labels"], lost = outputs["input_ids"], lost + lost_labels
        ids = np.array(inputs["input_ids"], np.int32)
        rows = {name: Packed.plain(np.array([row], np.int64)) for name, row in tensors.items()}
        packed = encode_row(rows) if rows else None
        return Sample(sample.origin, ids, None, len(ids) + lost, packed=packed)

    def _encoded(self, **texts: str | None) -> tuple[Any, int]:
        """What the tokenizer makes of the texts within `seq_len`, and how many tokens it cuts."""
        reference, seq_len = self.context.tokenizer.reference, self.context.recipe.seq_len
        whole = reference(**texts, return_special_tokens_mask=True, verbose=False)
        if (lost := len(whole["input_ids"]) - seq_len) <= 0:
            return whole, 0
        if (special := sum(whole["special_tokens_mask"])) >= seq_len:
            raise no_room(seq_len, special)
        return reference(**texts, truncation=True, max_length=seq_len, verbose=False), lost


def has_tensors(recipe: Recipe, tokenizer: Tokenizer) -> bool:
    """Whether a table's rows may hold tensors beside their tokens."""
    return tokenizer.processor is not None or any(each.has_partners for each in recipe.sources)


def batching_of_partners(recipe: Recipe, tokenizer: Tokenizer) -> dict[str, Any]:
    """What a loader needs to know of these tensors. Nothing, if the rows have none."""
    rules = {}
    has_types = "token_type_ids" in tokenizer.model["model_input_names"]
    if has_types and any(source.has_partners for source in recipe.sources):
        padding = tokenizer.reference.pad_token_type_id
        rules["token_type_ids"] = Rule("tokens", padding, text=0, always="int64")
    if recipe.sources[0].target:
        rules["labels"] = Rule("target", tokenizer.model["pad_token_id"])
    tensors = {name: dataclasses.asdict(rule) for name, rule in rules.items()}
    return {"tokens_name": "input_ids", "tensors": tensors} if tensors else {}
