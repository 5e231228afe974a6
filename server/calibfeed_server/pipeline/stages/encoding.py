"""The stage that tokenizes a chunk's documents, straight into int32."""

from collections.abc import Iterator

import numpy as np

from calibfeed_server.pipeline.items import BadRecord, Document, Dropped, Ids, Sample, Span, Tokens
from calibfeed_server.pipeline.stages.base import MapStage
from calibfeed_server.pipeline.tokenizer.generation_tags import TaggedSpans


class Encode(MapStage):
    def __call__(self, items: Iterator[Document | Dropped]) -> Iterator[Sample | Dropped]:
        """Encodes the chunk's texts together, which is far faster. `apply` does any that remain."""
        chunk, encoder = list(items), self.context.encoder
        texts: list[tuple[Document, str]] = []
        for item in chunk:
            if not isinstance(item, Document) or not isinstance(item.content, str):
                continue
            # Beside a processor's work on media, fastokens would not repay its loading.
            if item.media or item.partners:
                continue
            if not item.spans or self.context.tokenizer.spellings:
                texts.append((item, item.content))
        slow = []
        rows = encoder.encode_fast([text for _, text in texts])
        for (document, text), ids in zip(texts, rows, strict=True):
            if ids is not None and (tokens := self._masked(text, ids, document.spans)):
                document.content, document.origin.engine = tokens, "fastokens"
            elif not document.spans:
                slow.append((document, text))
        rows = encoder.encode_by_reference([text for _, text in slow])
        for (document, _), ids in zip(slow, rows, strict=True):
            if ids is not None:
                document.content = Tokens(ids)
        return super().__call__(iter(chunk))

    def _masked(self, text: str, ids: Ids, spans: list[Span] | None) -> Tokens | None:
        """The ids with the mask of any spans, or None if only transformers can place that."""
        if not spans:
            return Tokens(ids)
        spellings = self.context.tokenizer.spellings
        if not (offsets := spellings and spellings.offsets(text, ids)):
            return None
        if isinstance(spans, TaggedSpans) and not spans.are_clear_in(offsets):
            return None
        return Tokens(ids, offsets.mask(spans))

    def apply(self, document: Document) -> Sample | Dropped:
        if document.partners:  # `EncodePartners` gives it its tokens.
            return Sample(
                document.origin, np.empty(0, np.int32), None, 0, partners=document.partners
            )
        tokens = self._tokens(document)
        if document.media:  # The processor tokenizes it again. These ids only place the mask.
            return Sample(document.origin, tokens.ids, tokens.mask, 0, media=document.media)
        if not len(tokens.ids):
            return Dropped("empty")
        if document.framed:
            return self._framed(document, tokens)
        return self._bare(document, tokens)

    def _tokens(self, document: Document) -> Tokens:
        content, tokenizer = document.content, self.context.tokenizer
        if isinstance(content, Tokens):
            return content
        if isinstance(document.spans, TaggedSpans):
            return document.spans.ask_transformers()
        try:
            if document.spans:
                return Tokens(*tokenizer.encode_with_mask(content, document.spans))
            return Tokens(tokenizer.encode([content])[0])
        except MemoryError:
            raise
        except Exception as error:  # `tokenizers` raises no narrower kind.
            raise BadRecord(f"the tokenizer fails on it: {error!s:.200}") from None

    def _framed(self, document: Document, tokens: Tokens) -> Sample | Dropped:
        """The sample with the special tokens that the tokenizer puts around a text."""
        prefix, body, suffix = (
            self.context.tokenizer.prefix,
            tokens.ids,
            self.context.tokenizer.suffix,
        )
        if len(prefix) and body[0] == prefix[-1]:  # Text that is already rendered has its BOS.
            if not len(others := np.flatnonzero(body != prefix[-1])):
                return Dropped("empty")
            body = body[others[0] :]
        ids = np.concatenate([prefix, body, suffix]) if len(prefix) or len(suffix) else body
        mask = tokens.mask
        if mask is not None:
            mask = np.pad(mask[len(mask) - len(body) :], (len(prefix), len(suffix)))
        elif self.context.recipe.loss_mask and document.origin.plain:
            mask = np.ones(len(ids), np.uint8)  # Plain text is selected whole.
        return Sample(document.origin, ids, mask, len(ids), len(prefix), len(suffix))

    def _bare(self, document: Document, tokens: Tokens) -> Sample:
        ids, prefix = tokens.ids, self.context.tokenizer.prefix
        head = len(prefix) if len(prefix) and np.array_equal(ids[: len(prefix)], prefix) else 0
        return Sample(document.origin, ids, tokens.mask, len(ids), head, 0, tokens.restarts)
