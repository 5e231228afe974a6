"""Quantizes a model to 4 bits with llm-compressor's GPTQ.

Usage: python with_llm_compressor.py MODEL SOURCE OUTPUT
       torchrun --nproc-per-node 2 with_llm_compressor.py MODEL SOURCE OUTPUT
"""

import sys

import torch
import torch.distributed as dist
from compressed_tensors.distributed import init_dist
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.utils.dev import load_context
from transformers import AutoModelForCausalLM

import calibfeed

model_id, source, output = sys.argv[1:]
if dist.is_torchelastic_launched():
    if torch.accelerator.is_available():
        init_dist()
    else:
        dist.init_process_group("gloo")

with load_context():  # The ranks share one copy of the weights.
    model = AutoModelForCausalLM.from_pretrained(model_id, device_map="auto_offload")
weights = {"num_bits": 4, "strategy": "group", "group_size": 64}
recipe = GPTQModifier(
    config_groups={"linear": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"]
)

# Every rank asks for all the rows, and gets its own share. A real run takes about 512 of 2,048.
loader = calibfeed.loader(source, tokenizer=model_id, num_samples=32, seq_len=128)
print(f"This rank calibrates on {len(loader)} rows.")
oneshot(model, dataset=loader, recipe=recipe, output_dir=output)

if dist.is_initialized():
    dist.destroy_process_group()
