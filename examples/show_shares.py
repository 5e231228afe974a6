"""Prints the rows that each rank gets, when every two ranks hold one copy of a model.

Usage: torchrun --nproc-per-node 4 show_shares.py SOURCE
"""

import sys
import time
import zlib

import torch.distributed as dist

import calibfeed

dist.init_process_group("gloo")
start = time.monotonic()
loader = calibfeed.loader(
    sys.argv[1],
    tokenizer="openai-community/gpt2",
    num_samples=16,
    seq_len=256,
    fit="pack",
    batch_size=4,
    group_size=2,
    extra_columns=["row_id"],
)
rows, checksum = [], 0
for batch in loader:
    rows += batch["row_id"].flatten().tolist()
    checksum = zlib.crc32(batch["input_ids"].numpy().tobytes(), checksum)
seconds = time.monotonic() - start

line = f"  rank {dist.get_rank()}: rows {rows}, tokens' checksum {checksum:08x}, {seconds:.2f} s"
lines = [""] * dist.get_world_size()
dist.all_gather_object(lines, line)
if dist.get_rank() == 0:
    print("\n".join(lines))
dist.destroy_process_group()
