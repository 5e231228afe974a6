"""Calibrates a model for INT8 weights and activations with AMD Quark.

Usage: python with_quark.py MODEL SOURCE OUTPUT
"""

import sys

from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors
from transformers import AutoModelForCausalLM

import calibfeed

model_id, source, output = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(model_id).eval()
quantizer = ModelQuantizer(LLMTemplate.get(model.config.model_type).get_config("int8"))
# Quark does not move batches, so the loader does. A real run takes about 128 rows of 512.
loader = calibfeed.loader(
    source, tokenizer=model_id, num_samples=16, seq_len=128, fit="full", device=model.device
)
export_safetensors(quantizer.freeze(quantizer.quantize_model(model, loader)), output)
