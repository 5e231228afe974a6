"""Quantizes a model to 4 bits with mlx-lm's GPTQ. It needs no torch.

Usage: python with_mlx_lm.py MODEL SOURCE OUTPUT
"""

import sys

import mlx.core as mx
from mlx_lm.quant.gptq import gptq_quantize
from mlx_lm.utils import load, save

import calibfeed

model_id, source, output = sys.argv[1:]
model, tokenizer, config = load(model_id, return_config=True)
# It takes one array without a mask, so the rows must be full. A real run takes 128 or more of 512.
recipe = calibfeed.Recipe(source, tokenizer=model_id, num_samples=8, seq_len=64, fit="pack")
[batch] = calibfeed.Client().prepare(recipe).numpy(batch_size=recipe.num_samples)
model, config["quantization"] = gptq_quantize(
    model,
    mx.array(batch["input_ids"]),
    bits=4,
    group_size=64,
    fallback_bits=6,
    fallback_group_size=64,
)
save(output, model_id, model, tokenizer, config)
