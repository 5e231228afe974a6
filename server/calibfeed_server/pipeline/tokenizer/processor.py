"""A processor as transformers loads it, and the one way in which a build calls it."""

import contextlib
import inspect
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from cachetools import LRUCache

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.options import suggestion
from calibfeed.contract.wire.combining import NO_TOKENS, Rule
from calibfeed.contract.wire.packed import Array
from calibfeed_server.pipeline.tokenizer.quick_pixels import quick_steps
from calibfeed_server.pipeline.tokenizer.wordless import Wordless
from calibfeed_server.runtime import hidden_torch
from calibfeed_server.runtime.libraries import library_version

_PARTS = {"image": ("image_processor",), "audio": ("feature_extractor", "audio_processor")}
_LIBRARIES = {"image": ("pillow",), "audio": ("soundfile", "soxr")}
# Gemma's prompts hold the token that opens an image, and not the one that fills it.
_MARKERS = {"image": ("boi_token", "image_token"), "audio": ("audio_token",)}

_GROUPS = ("text_kwargs", "images_kwargs", "audio_kwargs", "common_kwargs")
_OURS = ("text", "images", "audio", "videos", "return_tensors", "sampling_rate")
_CUTTING = ("padding", "padding_side", "truncation", "max_length", "add_special_tokens")


@dataclass(frozen=True)
class Prompt:
    """What the processor takes for one row."""

    text: str
    images: list[Any] = field(default_factory=list)
    clips: list[Array] = field(default_factory=list)


class Processor:
    def __init__(self, reference: Any) -> None:
        self.reference = reference
        self.wordless = isinstance(reference, Wordless)
        self.name: str = reference.name if self.wordless else type(reference).__name__
        self.parts = {
            kind: part for kind, names in _PARTS.items() if (part := _first(reference, names))
        }
        self.markers = {
            kind: str(marker)
            for kind in self.parts
            if (marker := _first(reference, _MARKERS[kind]))
        }
        self.rate: int = getattr(self.parts.get("audio"), "sampling_rate", 16_000)
        # Whisper's features have room for 30 seconds, and it silently cuts off the rest.
        self.most_samples: int | None = getattr(self.parts.get("audio"), "n_samples", None)
        # What builds have found of how it batches, for each set of options.
        self.batchings: LRUCache[str, tuple[str, dict[str, Rule], bool]] = LRUCache(maxsize=16)
        self._tensor_type = "pt" if hidden_torch.can_import() else "np"

    @property
    def facts(self) -> dict[str, Any]:
        """All that decides the tensors: the configuration, and the code that computes them."""
        classes = [type(each) for each in (self.reference, *self.parts.values())]
        libraries = ["transformers", *(name for kind in self.parts for name in _LIBRARIES[kind])]
        libraries += ["torch", "torchvision"] if self._tensor_type == "pt" else []
        return {
            "configuration": _without_origins(json.loads(self.reference.to_json_string())),
            "classes": [kind.__name__ for kind in classes],
            "code": [
                Path(inspect.getfile(kind)).read_text()
                for kind in classes
                if kind.__module__.startswith("transformers_modules.")
            ],
            "versions": {name: library_version(name) for name in libraries},
        }

    def __call__(self, prompts: Sequence[Prompt], options: Mapping[str, Any]) -> dict[str, Array]:
        arguments = {**options, "text": [prompt.text for prompt in prompts]}
        if any(prompt.images for prompt in prompts):
            arguments["images"] = [prompt.images for prompt in prompts]
        if clips := [clip for prompt in prompts for clip in prompt.clips]:
            arguments |= {"audio": clips, "sampling_rate": self.rate}
        bos = self.reference.tokenizer.bos_token
        if bos and prompts[0].text.startswith(bos):
            arguments["add_special_tokens"] = False
        prefix = {name: arguments.pop(name) for name in self._prefix_options if name in options}
        with quick_steps(self.parts.get("image")), self._with_prefix(prefix):
            outputs = self.reference(**arguments, return_tensors=self._tensor_type)
        return {name: _array(name, value) for name, value in outputs.items() if value is not None}

    @property
    def _prefix_options(self) -> tuple[str, ...]:
        """The options that Whisper's tokenizer takes when it is made, and not with each call."""
        is_whisper = hasattr(self.reference.tokenizer, "get_decoder_prompt_ids")
        return ("language", "task", "predict_timestamps") if is_whisper else ()

    @contextlib.contextmanager
    def _with_prefix(self, options: Mapping[str, Any]) -> Iterator[None]:
        """Has Whisper's tokenizer start transcripts as these options say, inside the block."""
        if not options:
            yield
            return
        tokenizer = self.reference.tokenizer
        before = {name: getattr(tokenizer, name) for name in options}
        try:
            try:
                tokenizer.set_prefix_tokens(**options)
            except (ValueError, AttributeError) as error:
                raise InvalidRequest(f"Check processor_kwargs. {error!s:.300}") from None
            yield
        finally:
            for name, value in before.items():  # `set_prefix_tokens` cannot set one to None.
                setattr(tokenizer, name, value)
            tokenizer.set_prefix_tokens()

    def check_options(self, options: Mapping[str, Any]) -> None:
        """Refuses `processor_kwargs` that we set, or that transformers would silently ignore."""
        known = [*self._option_names(), *self._prefix_options]
        for group, given in [(None, options), *((name, options.get(name)) for name in _GROUPS)]:
            if given is not None and not isinstance(given, dict):
                raise InvalidRequest(f"processor_kwargs[{group!r}] must be an object of options.")
            for name in given or ():
                of_tokens = group not in ("images_kwargs", "audio_kwargs")
                if name in _OURS or (name in _CUTTING and of_tokens):
                    raise InvalidRequest(
                        f"processor_kwargs cannot set {name!r}. The recipe's seq_len cuts rows, "
                        "and the loader pads them and makes the tensors."
                    )
                if name not in known:
                    raise InvalidRequest(
                        f"{self.name} has no option {name!r:.80}."
                        f"{suggestion(name, known)} Check processor_kwargs."
                    )

    def _option_names(self) -> list[str]:
        names = set(_GROUPS)
        owners = [self.reference, *self.parts.values()]
        for owner in owners:
            names.update(inspect.signature(owner.__call__).parameters)
        typed = [getattr(owner, "valid_kwargs", None) for owner in owners]
        typed += [getattr(self.reference, "valid_processor_kwargs", None)]
        # Before it named them in that attribute, a processor kept its options' class beside it.
        module = inspect.getmodule(type(self.reference))
        typed += [value for name, value in vars(module).items() if name.endswith("Kwargs")]
        for kind in typed:
            for name, inner in getattr(kind, "__annotations__", {}).items():
                names.update([name, *getattr(inner, "__annotations__", ())])
        return sorted(names - {"args", "kwargs"})


def split_tokens(outputs: dict[str, Array]) -> tuple[str, Array, dict[str, Array]]:
    """Splits a processor's outputs into the tokens' name, their ids, and the other tensors."""
    # Speech models take their tokens as labels.
    if not (
        name := next((key for key in ("input_ids", "labels", NO_TOKENS) if key in outputs), "")
    ):
        raise InvalidRequest(f"The processor gives no tokens, only {', '.join(outputs)}.")
    # The loader makes a mask of the tokens from their lengths. A speech model's is of the audio.
    made = (name, "attention_mask") if name == "input_ids" else (name,)
    return name, outputs[name], {key: value for key, value in outputs.items() if key not in made}


def _first(owner: Any, names: Sequence[str]) -> Any:
    return next(filter(None, (getattr(owner, name, None) for name in names)), None)


def _without_origins(value: Any) -> Any:
    """A configuration without the keys that saving adds, or the video processor we never use."""
    if not isinstance(value, dict):
        return value
    origins = ("processor_class", "auto_map", "video_processor")
    return {key: _without_origins(item) for key, item in value.items() if key not in origins}


def _array(name: str, value: Any) -> Array:
    if str(getattr(value, "dtype", "")) == "torch.bfloat16":  # NumPy has no such type.
        value = value.float()
    array = value.numpy() if hasattr(value, "numpy") else np.asarray(value)
    if array.dtype.kind not in "biufc":
        raise InvalidRequest(
            f"The processor returns {name!r}, which is not a tensor of numbers, so it cannot be "
            "stored. Leave out the processor_kwargs that ask for it."
        )
    return array
