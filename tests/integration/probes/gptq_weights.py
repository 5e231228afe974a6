"""GPTQ's weights from our loader, from the same tokens in a plain one, and from other tokens."""

import json
import sys
from pathlib import Path

from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from results import report, weights_digest
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import calibfeed

ROWS, SEQ_LEN = 8, 512

model_id, source = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(model_id)
texts = [json.loads(line)["text"] for line in Path(source).read_text().splitlines()]


def plain_loader(texts):
    options = {"truncation": True, "max_length": SEQ_LEN, "return_tensors": "pt"}
    return DataLoader([dict(tokenizer(text, **options)) for text in texts], batch_size=None)


def quantized(loader):
    model = AutoModelForCausalLM.from_pretrained(model_id)
    weights = {"num_bits": 4, "strategy": "group", "group_size": 64}
    groups = {"linear": {"targets": ["Linear"], "weights": weights}}
    oneshot(model, dataset=loader, recipe=GPTQModifier(config_groups=groups, ignore=["lm_head"]))
    return weights_digest(model)


ours = calibfeed.loader(
    source, tokenizer=tokenizer, num_samples=ROWS, seq_len=SEQ_LEN, shuffle=False
)
report(
    {
        "ours": quantized(ours),
        "same tokens": quantized(plain_loader(texts[:ROWS])),
        "other tokens": quantized(plain_loader(texts[ROWS : 2 * ROWS])),
    }
)
