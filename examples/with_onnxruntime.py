"""Exports an encoder such as BERT to ONNX, and quantizes it statically to INT8.

Usage: python with_onnxruntime.py MODEL SOURCE OUTPUT
"""

import sys
from pathlib import Path

import torch
from onnxruntime.quantization import quantize_static
from transformers import AutoModel

import calibfeed

model_id, source, output = sys.argv[1:]
Path(output).mkdir(exist_ok=True)
recipe = calibfeed.Recipe(source, tokenizer=model_id, num_samples=32, seq_len=64)
table = calibfeed.Client().prepare(recipe)
# The graph is exported for one shape, so every batch gets it.
shape = {"batch_size": 8, "pad_to": 64, "tail": "drop"}

model = AutoModel.from_pretrained(model_id).eval()
torch.onnx.export(model, (), f"{output}/float.onnx", kwargs=next(iter(table.loader(**shape))))
reader = calibfeed.OnnxReader(table.numpy(**shape))
quantize_static(
    f"{output}/float.onnx", f"{output}/int8.onnx", reader, op_types_to_quantize=["MatMul"]
)
