"""Calibrates a model for INT8 weights and activations with NVIDIA's ModelOpt.

Usage: python with_modelopt.py MODEL SOURCE OUTPUT
"""

import sys

import modelopt.torch.opt as mto
import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.utils.dataset_utils import create_forward_loop
from transformers import AutoModelForCausalLM

import calibfeed

model_id, source, output = sys.argv[1:]
device = "cuda" if torch.cuda.is_available() else "cpu"
mto.enable_huggingface_checkpointing()
model = AutoModelForCausalLM.from_pretrained(model_id).to(device)

# ModelOpt does not move batches, so the loader does. A real run takes about 512 rows of 2,048.
loader = calibfeed.loader(
    source, tokenizer=model_id, num_samples=32, seq_len=128, fit="full", batch_size=8, device=device
)
mtq.quantize(model, mtq.INT8_DEFAULT_CFG, create_forward_loop(dataloader=loader))
model.save_pretrained(output)
