"""Loading the processor that a tokenizer's files may also describe.

Text needs no processor, so a failure to load one is reported only when a record holds media.
"""

import inspect
import re
from collections.abc import Callable
from typing import Any

from calibfeed.contract.errors import CalibfeedError, InvalidRequest
from calibfeed_server.pipeline.tokenizer import guards, samples
from calibfeed_server.pipeline.tokenizer.guards import Config
from calibfeed_server.pipeline.tokenizer.processor import Processor
from calibfeed_server.runtime import failures, hidden_torch
from calibfeed_server.runtime.settings import Settings

_FILES = ("processor_config.json", "preprocessor_config.json")
_MULTIMODAL_KEY = re.compile("processor_class|vision|image|audio|mel_bins|conv_stride|thinker")


def load_processor(
    where: str,
    options: dict[str, Any],
    tokenizer: Any,
    read_config: Callable[[str], Config],
    settings: Settings,
) -> Processor | str | None:
    """The processor, or why it cannot be used, or None if there is only a tokenizer."""
    configs = {name: read_config(name) for name in guards.CONFIG_FILES}
    # Each file that a Hub repository lacks costs a request, which a text model is spared.
    hinted = any(_MULTIMODAL_KEY.search(key) for config in configs.values() for key in config)
    if not hinted and not options.get("local_files_only"):
        return None
    try:
        own = {name: read_config(name) for name in _FILES}
        if not any(own.values()):
            return None
        for module in ("PIL", "soundfile", "soxr"):
            failures.require(module, "media", "A processor")
        guards.check_processor({**own, "audio_tokenizer": read_config(guards.AUDIO_TOKENIZER)})
        if options["trust_remote_code"]:
            guards.check_borrowed_code(own, settings)
        return called_once(_load(where, options, tokenizer, [*own.values(), *configs.values()]))
    except CalibfeedError as error:
        return str(error)
    except Exception as error:  # transformers raises every kind for files that it cannot read.
        # A download that failed must not be remembered as a tokenizer without a processor.
        download = isinstance(error, OSError) and not options.get("local_files_only")
        if download or isinstance(error, MemoryError):
            raise
        if absent := hidden_torch.missing_for(error):
            return f"This processor needs {' and '.join(absent)} on the server. Install that there."
        detail = " ".join(str(error).replace(where, "its files").split())[:300]
        return f"The processor cannot be loaded by transformers: {detail.rstrip('.')}."


def _load(where: str, options: dict[str, Any], tokenizer: Any, configs: list[Config]) -> Any:
    from transformers import AutoProcessor
    from transformers.models.auto import processing_auto

    own_code = any("AutoProcessor" in config.get("auto_map", ()) for config in configs)
    if own_code and options["trust_remote_code"]:
        return AutoProcessor.from_pretrained(where, **options)
    names = [config.get("processor_class") for config in configs]
    names += [processing_auto.PROCESSOR_MAPPING_NAMES.get(c.get("model_type")) for c in configs]
    name = next(filter(None, names), "")
    kind = processing_auto.processor_class_from_name(name) if name else None
    if not hasattr(kind, "get_attributes"):
        hint = ". If you trust its own code, pass trust_remote_code=True" if own_code else ""
        raise ValueError(f"it has no processor class {name!r:.80}{hint}")
    return _assembled(kind, where, options, tokenizer)


def _assembled(kind: Any, where: str, options: dict[str, Any], tokenizer: Any) -> Any:
    """Builds a processor from its parts, with our checked tokenizer and no video processor.

    `from_pretrained` loads that too, and with it torchvision, which Qwen-VL otherwise never needs.
    """
    import transformers

    parts = {}
    for name in kind.get_attributes():
        if name in ("tokenizer", "video_processor"):
            parts[name] = tokenizer if name == "tokenizer" else None
        elif name == "image_processor":
            parts[name] = transformers.AutoImageProcessor.from_pretrained(where, **options)
        elif name in ("feature_extractor", "audio_processor"):
            parts[name] = transformers.AutoFeatureExtractor.from_pretrained(where, **options)
        else:
            raise InvalidRequest(f"{kind.__name__} has a {name}, which calibfeed cannot load.")
    config, _ = kind.get_processor_dict(where, **options)
    accepted = inspect.signature(kind.__init__).parameters
    processor = kind.__new__(kind)
    processor.check_argument_for_proper_class = lambda name, part: type(part)
    processor.__init__(**{name: config[name] for name in config if name in accepted} | parts)
    del processor.check_argument_for_proper_class
    return processor


def called_once(reference: Any) -> Processor:
    """Tries the processor on made-up media, since some need torch only when they are called."""
    processor = Processor(reference)
    for kind in processor.parts:
        try:
            processor(
                [samples.prompt(processor.markers.get(kind, "") + "a", [kind], processor)], {}
            )
        except Exception as error:  # Any other fault is met with a real record, if at all.
            if hidden_torch.missing_for(error):
                raise
    return processor
