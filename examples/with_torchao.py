"""Quantizes a model to INT8 with torchao's SmoothQuant.

Usage: python with_torchao.py MODEL SOURCE OUTPUT
"""

import sys
from pathlib import Path

import torch
from torchao.prototype.smoothquant import SmoothQuantConfig
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_
from transformers import AutoModelForCausalLM

import calibfeed

model_id, source, output = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(model_id).eval()
int8 = Int8DynamicActivationInt8WeightConfig(version=2)

quantize_(model.model, SmoothQuantConfig(int8, step="prepare"))
# Its observers join all batches, so the rows must have one length.
loader = calibfeed.loader(source, tokenizer=model_id, num_samples=16, seq_len=128, fit="full")
with torch.no_grad():
    for batch in loader:
        model(**batch)
quantize_(model.model, SmoothQuantConfig(int8, step="convert"))

Path(output).mkdir(exist_ok=True)
torch.save(model.state_dict(), f"{output}/model.pt")
