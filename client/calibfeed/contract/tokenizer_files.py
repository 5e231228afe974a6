"""Which of a model's files its tokenizer needs, so that its weights are never sent or fetched."""

import fnmatch
from collections.abc import Iterable

TEMPLATE_FOLDER = "additional_chat_templates"

_VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.*.json",
    "tokenizer.model*",
    "tekken.json",
    "*vocab*.json",
    "*vocab*.txt",
    "*.model",
    "*.spm",
    "*.tiktoken",
    "*.tokenizer",
)
_COMPANIONS = (
    "config.json",
    "*tokenizer_config.json",
    "*processor_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    f"{TEMPLATE_FOLDER}/*.jinja",
    "merges.txt",
    "bpe.codes",
    "dict.txt",
    "normalizer.json",
    "emoji.json",
    "byte_maps.json",
    "word_*.json",
)


def tokenizer_names(names: Iterable[str], *, with_code: bool) -> list[str]:
    """The tokenizer's among a folder's files and templates. Empty if the folder holds none."""
    shown = [name for name in names if not name.rpartition("/")[2].startswith(".")]
    signs = (*_VOCABULARIES, "tokenizer_config.json", "preprocessor_config.json")
    if not any(_matches(name, signs) for name in shown):
        return []
    wanted = (*_VOCABULARIES, *_COMPANIONS, *(["*.py"] if with_code else []))
    return [name for name in shown if _matches(name, wanted)]


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
