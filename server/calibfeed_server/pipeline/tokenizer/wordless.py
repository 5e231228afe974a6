"""Models that take images or audio alone, such as ViT, and so have no tokenizer.

Their image processor or feature extractor is made to look like a processor that gives one token.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from calibfeed.contract.wire.combining import NO_TOKENS
from calibfeed_server.pipeline.tokenizer import guards
from calibfeed_server.pipeline.tokenizer.guards import Config
from calibfeed_server.runtime import failures
from calibfeed_server.runtime.settings import Settings

CONFIG_FILE = "preprocessor_config.json"
_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "spiece.model", "tokenizer.model")


def is_wordless(configs: dict[str, Config], find: Callable[[str], str | None]) -> bool:
    """Whether a model has a preprocessor and no tokenizer. `find` gives a file's path, or None."""
    if configs["tokenizer_config.json"] or not find(CONFIG_FILE):
        return False
    return not any(map(find, _VOCABULARIES))


class Wordless:
    """Stands in for a processor, around the one part that the model has."""

    def __init__(
        self, where: str, options: dict[str, Any], read: Callable[[str], Config], settings: Settings
    ) -> None:
        import tokenizers
        import transformers

        for module in ("PIL", "soundfile", "soxr"):
            failures.require(module, "media", "A processor")
        guards.check_processor({CONFIG_FILE: (config := read(CONFIG_FILE))})
        if config.keys() & {"image_processor_type", "feature_extractor_type"}:
            # The model's config, which may name another model as DETR's does, is then not read.
            options = options | {"config": transformers.PretrainedConfig()}
        else:
            guards.safe_overrides({name: read(name) for name in guards.CONFIG_FILES})
        if options["trust_remote_code"]:
            guards.check_borrowed_code({CONFIG_FILE: config}, settings)
        is_audio = "sampling_rate" in config
        kind = transformers.AutoFeatureExtractor if is_audio else transformers.AutoImageProcessor
        self._part = kind.from_pretrained(where, **options)
        setattr(self, "feature_extractor" if is_audio else "image_processor", self._part)
        words = {"<audio>" if is_audio else "<image>": 0, "<text>": 1}
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="<text>"))
        self.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)

    @property
    def name(self) -> str:
        return type(self._part).__name__

    def __call__(
        self, text: list[str], images: Any = None, audio: Any = None, **options: Any
    ) -> dict[str, Any]:
        media = audio or [image for own in images for image in own]
        return {**self._part(media, **options), NO_TOKENS: np.zeros((len(text), 1), np.int64)}

    def to_json_string(self) -> str:
        return str(self._part.to_json_string())
