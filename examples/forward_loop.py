"""Finds the largest input of each linear layer, as a quantizer of your own would.

Usage: python forward_loop.py MODEL SOURCE
"""

import sys
from functools import partial

import torch
from transformers import AutoModelForCausalLM

import calibfeed

model_id, source = sys.argv[1:]
device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(model_id).to(device)
largest: dict[str, float] = {}


def observe(name: str, layer: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
    largest[name] = max(largest.get(name, 0.0), inputs[0].abs().max().item())


for name, layer in model.named_modules():
    if isinstance(layer, torch.nn.Linear):
        layer.register_forward_pre_hook(partial(observe, name))

# Full rows need no padding, which would be observed like any other token.
loader = calibfeed.loader(
    source, tokenizer=model_id, num_samples=32, seq_len=128, fit="full", batch_size=8, device=device
)
with torch.no_grad():
    for batch in loader:
        model(**batch)

for name, value in largest.items():
    print(f"{name} {value:.4f}")
