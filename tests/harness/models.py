"""The tokenizers that tests use, loaded by transformers alone."""

import functools
from importlib.metadata import version

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL3 = "HuggingFaceTB/SmolLM3-3B"  # Its template has tools, thinking and today's date.
GPT2 = "openai-community/gpt2"
BERT = "cross-encoder/ms-marco-MiniLM-L6-v2"  # A reranker, with token types.
T5 = "google-t5/t5-small"
XLMR = "FacebookAI/xlm-roberta-base"
ON_OLDEST_TRANSFORMERS = version("transformers") == "5.0.0"


@functools.cache
def reference(name):
    """Shared between tests, so do not change it."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)
