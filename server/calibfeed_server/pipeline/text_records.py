"""A short cut for a chunk whose records are nothing but text: they become samples all at once.

It gives what the stages would give for each record, and leaves to them any chunk in which a record
is in doubt or at fault, so that only they have messages.
"""

import itertools
from typing import Any

import numpy as np

from calibfeed_server.pipeline.items import Dropped, Ids, Origin
from calibfeed_server.pipeline.records.columns import is_blank
from calibfeed_server.pipeline.records.hashing import record_hashes, record_key
from calibfeed_server.pipeline.samples import FACTS, Hasher, Samples, Traits
from calibfeed_server.pipeline.stages.base import Context
from calibfeed_server.pipeline.stages.rendering import placeholders_in
from calibfeed_server.sources.batches import Batch
from calibfeed_server.store.record_hashes import Hashes
from calibfeed_server.store.row_blocks import Lists


def text_samples(batch: Batch, context: Context) -> tuple[Samples, Hasher] | None:
    """What the usual stages make of a loaded batch, or None if they must be asked."""
    if context.recipe.loss_mask is not None or not (records := batch.texts()):
        return None
    files, indexes, texts = zip(*records, strict=True)
    # JSON may be a request's settings, and a text that is rendered already has its own BOS.
    tokenizer = context.tokenizer
    unusual = ('{"', *filter(None, map(tokenizer.markers.get, tokenizer.prefix[-1:].tolist())))
    if any(text.startswith(unusual) for text in texts):
        return None
    live = [not is_blank(text) for text in texts]
    if (encoded := _encoded(list(itertools.compress(texts, live)), context)) is None:
        return None
    tokens, traits = encoded
    own = np.zeros(len(traits), FACTS)
    own["file"], own["index"] = np.array([files, indexes])[:, live]
    own["size"] = own["length"] = own["encoded"] = tokens.lengths
    own["head"], own["tail"] = len(tokenizer.prefix), len(tokenizer.suffix)
    own["start"], own["live"] = tokens.starts, True
    facts, about = np.zeros(len(texts), FACTS), np.full(len(texts), Dropped("empty"), object)
    facts[live], about[live] = own, np.fromiter(traits, object)

    def hashes(places: list[int]) -> Hashes:
        ids = context.stream.file_ids
        return record_hashes([record_key(ids[files[at]], indexes[at], texts[at]) for at in places])

    return Samples(facts, about, tokens.values, None), hashes


def _encoded(texts: list[str], context: Context) -> tuple[Lists, list[Traits]] | None:
    """The texts' ids between their special tokens. None if there is no text, or an unusual one."""
    try:
        fast = context.encoder.encode_fast(texts)
        placeholders = [placeholders_in(text.encode()) for text in texts]
    except UnicodeEncodeError:
        return None
    refused = [text for text, ids in zip(texts, fast, strict=True) if ids is None]
    slow = iter(context.encoder.encode_by_reference(refused))
    rows: list[Any] = [next(slow) if ids is None else ids for ids in fast]
    prefix, suffix = context.tokenizer.prefix, context.tokenizer.suffix
    if not rows or not all(_needs_only_framing(ids, prefix) for ids in rows):
        return None
    if len(prefix) or len(suffix):
        rows = [np.concatenate([prefix, ids, suffix]) for ids in rows]
    engines = ["transformers" if ids is None else "fastokens" for ids in fast]
    kinds = list(zip(placeholders, engines, strict=True))
    shared = {
        (count, engine): Origin(0, 0, "", "text", plain=True, placeholders=count, engine=engine)
        for count, engine in set(kinds)
    }
    traits = {kind: Traits(origin) for kind, origin in shared.items()}
    return Lists.of(rows, np.int32), [traits[kind] for kind in kinds]


def _needs_only_framing(ids: Ids | None, prefix: Ids) -> bool:
    """Whether a text has tokens, and does not start with a BOS of its own."""
    return ids is not None and len(ids) > 0 and not (len(prefix) and ids[0] == prefix[-1])
