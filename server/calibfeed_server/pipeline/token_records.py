"""A short cut for a chunk whose records are tokens already: its arrays become samples at once.

It gives what the stages would give for each record, and leaves to them any chunk in which a record
is in doubt or at fault, so that only they have messages.
"""

import numpy as np

from calibfeed_server.pipeline.items import Dropped, Mask, Origin
from calibfeed_server.pipeline.records.forms.tokens import IGNORED_LABEL, MASKS
from calibfeed_server.pipeline.records.hashing import token_hashes
from calibfeed_server.pipeline.samples import FACTS, Samples, Traits
from calibfeed_server.pipeline.stages.base import Context
from calibfeed_server.sources.batches import Batch
from calibfeed_server.sources.vocabulary import TOKENS
from calibfeed_server.store.row_blocks import Lists, Values

_COLUMNS = {TOKENS, *MASKS, "labels", "attention_mask", "position_ids", "token_type_ids"}


def token_samples(batch: Batch, context: Context) -> Samples | None:
    """What the usual stages make of a loaded batch, or None if they must be asked."""
    found = batch.number_columns()
    if found is None or not {TOKENS} <= found.columns.keys() <= _COLUMNS:
        return None
    lengths = found.columns[TOKENS].lengths
    if not all(np.array_equal(column.lengths, lengths) for column in found.columns.values()):
        return None
    unread = {name: column.values for name, column in found.columns.items()}
    ids, attended = unread.pop(TOKENS), unread.pop("attention_mask", None)
    positions, mask = unread.pop("position_ids", None), None
    if context.recipe.loss_mask is not None and (mask := _loss_mask(unread)) is None:
        return None
    if attended is not None and not _is_flags(attended):
        return None
    if attended is not None and not attended.all():
        real = attended.astype(bool)
        lengths = np.diff(np.append(0, np.cumsum(real))[np.cumsum(lengths)], prepend=0)
        ids = ids[real]
        mask, positions = (None if values is None else values[real] for values in (mask, positions))
    if not len(ids) or ids.min() < 0 or ids.max() >= context.tokenizer.vocab_size:
        return None
    tokens = Lists(ids.astype(np.int32, copy=False), lengths)
    starts = tokens.starts
    if positions is not None:
        at_starts = np.count_nonzero(positions[starts[lengths > 0]] == 0)
        if np.count_nonzero(positions == 0) > at_starts:
            return None
    facts = np.zeros(len(lengths), FACTS)
    facts["file"], facts["index"], facts["start"] = found.files, found.indexes, starts
    facts["size"] = facts["length"] = facts["encoded"] = lengths
    facts["hashes"] = token_hashes(context.stream.file_ids, found.files, found.indexes, tokens)
    facts["head"], facts["live"] = _heads(tokens, context), True
    traits = Traits(Origin(0, 0, "", "tokens", columns_left_out=tuple(unread)))
    samples = Samples(facts, np.full(len(facts), traits, object), tokens.values, mask)
    return samples.drop(lengths == 0, Dropped("empty"))


def _loss_mask(unread: dict[str, Values]) -> Mask | None:
    """Takes the column that gives the mask. None if there is none, or it is not only 0 and 1."""
    for name in MASKS:
        if (flags := unread.pop(name, None)) is not None:
            return flags.astype(np.uint8) if _is_flags(flags) else None
    labels = unread.pop("labels", None)
    return None if labels is None else np.array(labels != IGNORED_LABEL, np.uint8)


def _is_flags(values: Values) -> bool:
    return not ((values != 0) & (values != 1)).any()


def _heads(tokens: Lists, context: Context) -> Values:
    """For each row, the length of the tokenizer's prefix if it starts with that, and else 0."""
    prefix = context.tokenizer.prefix
    places = tokens.starts[:, None] + np.arange(len(prefix))
    starts_so = (tokens.values.take(places, mode="clip") == prefix).all(axis=1)
    return np.where(starts_so & (tokens.lengths >= len(prefix)), len(prefix), 0)
