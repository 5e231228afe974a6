"""Quantizes an encoder such as BERT to INT8 weights and activations with NNCF.

Usage: python with_nncf.py MODEL SOURCE OUTPUT
"""

import sys
from pathlib import Path

import nncf
import torch
from transformers import AutoModel

import calibfeed

model_id, source, output = sys.argv[1:]
model = AutoModel.from_pretrained(model_id).eval()
loader = calibfeed.loader(source, tokenizer=model_id, num_samples=32, seq_len=64, pad_to=64)
model = nncf.quantize(
    model, nncf.Dataset(loader), subset_size=len(loader), model_type=nncf.ModelType.TRANSFORMER
)
Path(output).mkdir(exist_ok=True)
torch.save(model.state_dict(), f"{output}/model.pt")
