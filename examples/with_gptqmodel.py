"""Quantizes a model to 4 bits with GPTQModel.

Usage: python with_gptqmodel.py MODEL SOURCE OUTPUT
"""

import sys

from gptqmodel import GPTQModel, QuantizeConfig

import calibfeed

model_id, source, output = sys.argv[1:]
model = GPTQModel.load(model_id, QuantizeConfig(bits=4, group_size=64))
# GPTQModel makes its own batches, so keep ours at one row. A real run takes about 512 of 2,048.
model.quantize(calibfeed.loader(source, tokenizer=model_id, num_samples=32, seq_len=128))
model.save(output)
