"""A tokenizer as transformers loads it, and the facts about it that a build needs."""

import functools
import hashlib
import inspect
import itertools
import json
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import zstandard

from calibfeed_server.pipeline.items import Ids, Mask, Span
from calibfeed_server.pipeline.tokenizer.fast_engine import (
    PROBES,
    FastEngine,
    load_fast_engine,
    probe_texts,
)
from calibfeed_server.pipeline.tokenizer.offsets import Offsets, Spellings
from calibfeed_server.pipeline.tokenizer.processor import Processor
from calibfeed_server.pipeline.tokenizer.round_trips import has_own_code
from calibfeed_server.runtime.settings import Settings

# A space within a token, in any of the ways in which vocabularies write one.
_TWO_WORDS = re.compile("[!-~][ Ġ▁]")
_SEQ2SEQ_CLASSES = ("T5", "ByT5", "MBart", "Marian", "Pegasus", "M2M100", "Nllb")


class Tokenizer:
    """A loaded tokenizer and its fingerprint. Builds share it, so none may change it."""

    def __init__(
        self, reference: Any, settings: Settings, processor: Processor | str | None = None
    ) -> None:
        """`reference` is transformers' tokenizer. A `processor` string says why there is none."""
        self.processor = processor if isinstance(processor, Processor) else None
        self.no_processor = processor if isinstance(processor, str) else None
        if self.processor:
            reference = self.processor.reference.tokenizer
            own = getattr(self.processor.reference, "chat_template", None)
            reference.chat_template = own or reference.chat_template
        self.reference = reference
        reference.truncation_side = (
            "right"  # As every row is cut. It is no part of the fingerprint.
        )
        # Whether its model is known to be an encoder-decoder. The model's config may also say so.
        self.for_seq2seq = type(reference).__name__.startswith(_SEQ2SEQ_CLASSES)
        self.sanitizes_chats = bool(getattr(reference, "sanitize_control_tokens", False))
        vocabulary = reference.get_vocab()
        self.vocab_size, ordinary = self._vocabulary(set(vocabulary.values()))
        self._keeps_words_apart = not _TWO_WORDS.search("\n".join(vocabulary))
        self.prefix, self.suffix = self._frame(ordinary)
        definition = None
        if (backend := getattr(reference, "backend_tokenizer", None)) is not None:
            backend.no_truncation()
            backend.no_padding()
            definition = backend.to_str()
        self.fingerprint = self._fingerprint(definition)
        # What `decoding` reads. A tokenizer written in Python has no such definition.
        self.compressed = zstandard.compress(definition.encode(), 1) if definition else None
        self._may_be_fast = settings.engine == "auto" and _encodes_by_backend_alone(reference)

    @functools.cached_property
    def fast(self) -> FastEngine | None:
        """The fastokens engine, if it can be used. Builds from ids never load it."""
        if not self._may_be_fast or self.compressed is None:
            return None
        definition = zstandard.decompress(self.compressed).decode()
        return load_fast_engine(definition, self._encode_bare, by_words=self._keeps_words_apart)

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        """Encodes texts with transformers, adding no special tokens and cutting nothing."""
        return [np.array(ids, np.int32) for ids in self._call(texts)["input_ids"]]

    def _encode_bare(self, texts: Sequence[str]) -> list[Ids]:
        """As `encode`, for a class that adds nothing to its backend. No offsets are computed."""
        backend = self.reference.backend_tokenizer
        backend.no_padding()  # A processor's call may have left these on.
        backend.no_truncation()
        encoded = backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(each.ids, np.int32) for each in encoded]

    @functools.cached_property
    def spellings(self) -> Spellings | None:
        """What gives offsets for the ids of fastokens, if it gives those of transformers."""
        if self.fast is None:
            return None
        spellings = Spellings(self.reference.backend_tokenizer, self.vocab_size)
        if not spellings.keeps_characters:
            return None
        texts = probe_texts([each.content for each in self.reference.added_tokens_decoder.values()])
        texts += [f"a{unicodedata.normalize('NFC', text)}" for text in PROBES]
        for text, encoding in zip(texts, self._call(texts).encodings, strict=True):
            derived = spellings.offsets(text, np.array(encoding.ids, np.int32))
            if derived and not np.array_equal(derived, _offsets_of(encoding)):
                return None
        return spellings

    def encode_with_mask(self, text: str, spans: list[Span]) -> tuple[Ids, Mask]:
        """A text's ids from transformers, and a mask of those with a character in a span."""
        encoded = self._call([text])
        ids = np.array(encoded["input_ids"][0], np.int32)
        if encoded.encodings:
            return ids, _offsets_of(encoded.encodings[0]).mask(spans)
        mask = np.zeros(len(ids), np.uint8)
        for start, end in spans:  # A tokenizer written in Python gives no offsets.
            before, through = self.encode([text[:start], text[:end]])
            mask[common_length(before, ids) : len(through)] = 1
        return ids, mask

    def frames_chat(self, text: str) -> bool:
        """Whether to add special tokens to a chat, as a processor does to one without a BOS."""
        if self.processor is None or not len(self.prefix) + len(self.suffix):
            return False
        return not (self.reference.bos_token and text.startswith(self.reference.bos_token))

    def _call(self, texts: Sequence[str]) -> Any:
        return self.reference(
            list(texts),
            add_special_tokens=False,
            return_attention_mask=False,
            return_token_type_ids=False,
            verbose=False,
        )

    @functools.cached_property
    def markers(self) -> dict[int, str]:
        """The added tokens, with which templates mark turns."""
        added = self.reference.added_tokens_decoder
        return {index: token.content for index, token in added.items() if token.content.strip()}

    @functools.cached_property
    def marker_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self.markers.values(), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    @property
    def model(self) -> dict[str, Any]:
        """What a loader needs to know to make batches for the model."""
        reference = self.reference
        pads = (reference.pad_token_id, reference.eos_token_id, 0)
        return {
            "pad_token_id": next(token for token in pads if token is not None),
            "bos_token_id": reference.bos_token_id,
            "eos_token_id": reference.eos_token_id,
            "padding_side": reference.padding_side,
            "vocab_size": self.vocab_size,
            "model_input_names": list(reference.model_input_names),
        }

    def _frame(self, ordinary: list[int]) -> tuple[Ids, Ids]:
        """The special tokens that the tokenizer puts before and after a text."""
        text = self.reference.decode(ordinary[:: len(ordinary) // 8 + 1])
        bare = self.encode([text])[0].tolist()
        framed = self.reference(text, verbose=False)["input_ids"]
        for start in range(len(framed) - len(bare) + 1):
            if bare and framed[start : start + len(bare)] == bare:
                after = framed[start + len(bare) :]
                return np.array(framed[:start], np.int32), np.array(after, np.int32)
        raise ValueError("it does not encode plain text")

    def _vocabulary(self, ids: set[int]) -> tuple[int, list[int]]:
        """One more than the highest id, which `len` is not if ids have gaps; and ordinary ids."""
        added = self.reference.added_tokens_decoder
        ordinary = sorted(ids - {index for index, token in added.items() if token.special})
        # Where its files are missing, transformers makes a tokenizer of special tokens alone.
        if len(ordinary) < 2:
            raise ValueError("it has no vocabulary")
        if (size := max(ids) + 1) > 2**31:
            raise ValueError("its ids do not fit in 32 bits")
        return size, ordinary

    def _fingerprint(self, definition: str | None) -> str:
        reference = self.reference
        named = reference.special_tokens_map.items()
        facts = {
            "model": self.model,
            "frame": [self.prefix.tolist(), self.suffix.tolist()],
            "special_tokens": {name: token for name, token in named if isinstance(token, str)},
            "chat_template": reference.chat_template,
            "split_special_tokens": reference.split_special_tokens,
            "sanitizes_chats": self.sanitizes_chats,
        }
        if self.processor:
            facts["processor"] = self.processor.facts
        if not _encodes_by_backend_alone(reference):
            facts["class"] = type(reference).__name__
            facts["probes"] = [ids.tolist() for ids in self.encode(PROBES)]
        digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode())
        digest.update((definition or json.dumps(reference.get_vocab(), sort_keys=True)).encode())
        if has_own_code(reference):
            digest.update(Path(inspect.getfile(type(reference))).read_bytes())
        return digest.hexdigest()


def common_length(one: Iterable[Any], other: Iterable[Any]) -> int:
    """How many leading items the two share."""
    pairs = zip(one, other, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def _offsets_of(encoding: Any) -> Offsets:
    pairs = np.fromiter(itertools.chain.from_iterable(encoding.offsets), np.int64)
    return Offsets(pairs[::2], pairs[1::2])


def _encodes_by_backend_alone(reference: Any) -> bool:
    from transformers import PreTrainedTokenizerFast

    return not reference.split_special_tokens and all(
        getattr(type(reference), method, None) is getattr(PreTrainedTokenizerFast, method)
        for method in ("__call__", "_encode_plus")
    )
