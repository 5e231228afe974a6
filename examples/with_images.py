"""Quantizes the language model of a vision-language model with llm-compressor's GPTQ.

Usage: python with_images.py MODEL SOURCE OUTPUT
SOURCE has images with captions or chats, as the preset flickr30k does.
"""

import sys

from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from transformers import AutoModelForImageTextToText, AutoTokenizer

import calibfeed

model_id, source, output = sys.argv[1:]
model = AutoModelForImageTextToText.from_pretrained(model_id)
weights = {"num_bits": 4, "strategy": "group", "group_size": 64}
recipe = GPTQModifier(
    config_groups={"linear": {"targets": ["Linear"], "weights": weights}},
    ignore=["lm_head", "re:.*vision_model.*", "re:.*connector.*"],
)

loader = calibfeed.loader(
    source,
    tokenizer=model_id,  # The server loads the model's processor.
    num_samples=8,  # A real run takes about 512.
    processor_kwargs={"do_image_splitting": False},  # For SmolVLM: one tile an image, not 17.
    dtype=model.dtype,
)
print("Each batch holds", ", ".join(next(iter(loader))))
oneshot(
    model,
    processor=AutoTokenizer.from_pretrained(model_id),
    dataset=loader,
    recipe=recipe,
    sequential_targets=["LlamaDecoderLayer"],
    output_dir=output,
)
