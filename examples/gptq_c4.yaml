# The GPTQ paper's C4 calibration set.
format_version: 1
sources:
  - path: allenai/c4
    data_files: en/c4-train.00000-of-01024.json.gz
    text: text
tokenizer: facebook/opt-125m
compat: gptq
num_samples: 128
seq_len: 2048
seed: 0
