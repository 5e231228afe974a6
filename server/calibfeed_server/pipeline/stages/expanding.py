"""The stage after encoding: the processor gives a record's tensors, and its tokens with theirs.

It takes one record at a time, since one photo can become 68 MB.
"""

import dataclasses
import itertools
import re

import numpy as np

from calibfeed.contract.errors import CalibfeedError, InvalidRequest
from calibfeed.contract.wire.combining import NO_TOKENS
from calibfeed.contract.wire.packed import Array, encode_row
from calibfeed_server.pipeline.items import (
    Attachment,
    BadRecord,
    Dropped,
    Ids,
    Mask,
    Media,
    Origin,
    Sample,
    Waveform,
)
from calibfeed_server.pipeline.media import decoding
from calibfeed_server.pipeline.media.compacting import compact
from calibfeed_server.pipeline.records.hashing import with_attachment
from calibfeed_server.pipeline.stages.base import Context, MapStage
from calibfeed_server.pipeline.tokenizer.loaded import common_length
from calibfeed_server.pipeline.tokenizer.processor import Prompt, split_tokens
from calibfeed_server.runtime import allocator

# Fresh pages for each image's arrays took a fifth of a processor's time. glibc allows no larger.
_LARGEST_REUSED = 32 * 1024**2
_MOST_REUSED = 256 * 1024**2


class ExpandMedia(MapStage):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._tokenizer, self._settings = context.tokenizer, context.settings
        self._options = context.recipe.processor_kwargs or {}
        if processor := context.tokenizer.processor:
            self._processor, markers = processor, [*processor.markers.values()]
            self._marker = re.compile("|".join(map(re.escape, markers)) or "(?!)")
            self._marker_ids = context.tokenizer.reference.convert_tokens_to_ids(markers)
            processor.check_options(self._options)
        elif self._options:
            why = (
                context.tokenizer.no_processor
                or "tokenizer= is a text tokenizer. Pass the model's."
            )
            raise InvalidRequest(f"processor_kwargs needs a processor. {why}")

    def apply(self, sample: Sample) -> Sample | Dropped:
        return sample if sample.media is None else self._expanded(sample, sample.media)

    def _check_recipe(self, where: str) -> None:
        recipe = self.context.recipe
        reasons = {
            "fit": recipe.fit not in ("truncate", "full") and "joins or splits records",
            "compat": recipe.compat and "is for text",
            "max_token_share": recipe.max_token_share and "would count their placeholder tokens",
        }
        for name, reason in reasons.items():
            if reason:
                raise InvalidRequest(
                    f"{where} holds an image or audio, and {name}={getattr(recipe, name)!r} "
                    f"{reason}, so it cannot apply. Leave the option out."
                )

    def _expanded(self, sample: Sample, media: Media) -> Sample | Dropped:
        self._check_recipe(sample.origin.where)
        allocator.keep_freed_memory(_LARGEST_REUSED, _MOST_REUSED)
        prompt = self._decoded(media, sample.origin)
        most = self._processor.most_samples
        if most and any(len(clip) > most for clip in prompt.clips):
            return Dropped("clip_too_long")
        name, ids, tensors = split_tokens(self._call(prompt))
        # Without a transcript, a CTC model's processor makes no labels.
        if name == NO_TOKENS or (sample.origin.form == "media" and not ids.size):
            if self.context.recipe.fit == "full":
                raise InvalidRequest("fit='full' counts tokens, and this model takes none.")
            ids, sample.origin.wordless = np.array([[self._tokenizer.model["pad_token_id"]]]), True
        if ids.shape[:-1] != (1,) or not ids.size:
            raise BadRecord(f"the processor makes tokens of the shape {ids.shape} of it")
        ids = ids[0].astype(np.int32)
        mask = None if sample.mask is None else self._moved(sample.mask, sample.ids, ids)
        whole = dataclasses.replace(sample, ids=ids, mask=mask, length=len(ids), media=None)
        return self._fitted(whole, tensors, media.text)

    def _fitted(self, sample: Sample, tensors: dict[str, Array], text: str) -> Sample | Dropped:
        """Cuts the tensors that have a value for each token. `Cut` then cuts the tokens."""
        length, seq_len, suffix = sample.length, self.context.recipe.seq_len, self._tokenizer.suffix
        sample.head = 0
        sample.tail = (
            len(suffix) if np.array_equal(sample.ids[length - len(suffix) :], suffix) else 0
        )
        if length > seq_len:
            if length - seq_len > self._text_after_media(sample, text):
                return Dropped("media_cut", length=length)
            lost = slice(seq_len - sample.tail, length - sample.tail)
            tensors = {
                name: np.delete(tensor, lost, 1) if tensor.shape[:2] == (1, length) else tensor
                for name, tensor in tensors.items()
            }
        sample.packed = encode_row({name: compact(tensor) for name, tensor in tensors.items()})
        return sample

    def _text_after_media(self, sample: Sample, text: str) -> int:
        """How many of the last tokens, before the closing special ones, are surely text."""
        *before, after = self._marker.split(text)
        plain = self._tokenizer.encode([after])[0].tolist()
        if before and plain[:1] and plain[0] in self._tokenizer.markers:
            del plain[0]  # A template may close the media with a token of its own.
        body = sample.ids[: sample.length - sample.tail].tolist()
        return common_length(reversed(plain), reversed(body))

    def _decoded(self, media: Media, origin: Origin) -> Prompt:
        """Decodes the attachments. They are read only here, so they also join the hashes."""
        prompt = Prompt(media.text)
        for each in media.attachments:
            if each.kind not in self._processor.parts:
                name = self._processor.name
                raise BadRecord(f"the record holds {each.what}, and {name} takes no {each.kind}")
            data = self._bytes(each)
            if each.kind == "audio":
                rate = self._processor.rate
                prompt.clips.append(decoding.decode_audio(data, each.what, rate, self._settings))
            elif isinstance(data, bytes):
                prompt.images.append(decoding.decode_image(data, each.what, self._settings))
            origin.key = with_attachment(origin.key, data)
        return prompt

    def _bytes(self, attachment: Attachment) -> bytes | Waveform:
        if isinstance(attachment.data, (bytes, Waveform)):
            return attachment.data
        data = attachment.data.read(self._settings.max_record_bytes + 1)
        what = f"the size of {attachment.what}"
        decoding.check_limit(self._settings, "max_record_bytes", len(data), what)
        return data

    def _call(self, prompt: Prompt) -> dict[str, Array]:
        try:
            return self._processor([prompt], self._options)
        except (CalibfeedError, MemoryError):
            raise
        except Exception as error:  # A processor can fail in any way.
            given = " with these processor_kwargs" if self._options else ""
            detail = " ".join(str(error).split())
            raise BadRecord(f"the processor fails on it{given}: {detail:.300}") from None

    def _moved(self, mask: Mask, plain: Ids, ids: Ids) -> Mask:
        """The mask of the tokens `plain`, for `ids`, in which placeholders have been filled."""
        moved = np.zeros(len(ids), np.uint8)
        edges = [-1, *np.flatnonzero(np.isin(plain, self._marker_ids)).tolist(), len(plain)]
        done = 0
        for before, after in itertools.pairwise(edges):
            if not len(selected := np.flatnonzero(mask[before + 1 : after]) + before + 1):
                continue
            # The text since the media is searched for too, but for its edge, which may have merged.
            span = slice(min(before + 3, selected[0]), selected[-1] + 1)
            start = _find(plain[span], ids, done)
            done = start + len(plain[span])
            moved[start:done] = mask[span]
        return moved


def _find(wanted: Ids, ids: Ids, first: int) -> int:
    for start in np.flatnonzero(ids[first:] == wanted[0]) + first:
        if np.array_equal(ids[start : start + len(wanted)], wanted):
            return int(start)
    raise BadRecord("the assistant's tokens cannot be found among the processor's")
