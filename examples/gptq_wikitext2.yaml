# The GPTQ paper's WikiText-2 calibration set. Wanda joins with " ".
format_version: 1
sources:
  - path: Salesforce/wikitext
    config: wikitext-2-raw-v1
    split: train
    text: text
    join: "\n\n"
tokenizer: facebook/opt-125m
compat: gptq
num_samples: 128
seq_len: 2048
seed: 0
