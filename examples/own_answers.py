"""Quantizes a model with llm-compressor's GPTQ, calibrated on its own answers.

Usage: transformers serve MODEL &        (or vLLM, SGLang or llama.cpp's server)
       python own_answers.py MODEL PROMPTS http://127.0.0.1:8000/v1 OUTPUT [SERVED_NAME]

PROMPTS is any source of chats or questions. SERVED_NAME is the model's name on its server, if that
is not MODEL. If the script is stopped, run it again: it asks only for the answers that are missing.
"""

import sys

from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from transformers import AutoModelForCausalLM

import calibfeed

model_id, source, url, output, *served_name = sys.argv[1:]

# A real run takes about 512 prompts, and answers of thousands of tokens.
prompts = calibfeed.Recipe(source, tokenizer=model_id, num_samples=4, seq_len=512)
answers = calibfeed.generate(
    prompts,
    url=url,
    model=served_name[0] if served_name else model_id,
    name="own-answers",
    temperature=0.7,
    max_tokens=16,
)
print(answers.report["answers"])

model = AutoModelForCausalLM.from_pretrained(model_id)
weights = {"num_bits": 4, "strategy": "group", "group_size": 64}
recipe = GPTQModifier(
    config_groups={"linear": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"]
)
oneshot(model, dataset=answers.loader(), recipe=recipe, output_dir=output)
