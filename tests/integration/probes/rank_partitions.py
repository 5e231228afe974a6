"""The rows of llm-compressor's split and of our share, at every rank of several worlds."""

import json
import sys

import torch.distributed as dist
from datasets import load_dataset
from llmcompressor.datasets.utils import get_rank_partition
from results import report, rows_of
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoTokenizer

import calibfeed

SEQ_LEN = 16

model_id, source, plans = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(model_id)


def share(num_samples, rank, world_size):
    # Both libraries read their rank from torch.distributed. No collective runs, so this process
    # can be each rank in turn.
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
    split = get_rank_partition("train", num_samples)
    texts = list(load_dataset("json", data_files=source, split=split)["text"])
    ours = calibfeed.loader(
        source, tokenizer=model_id, num_samples=num_samples, seq_len=SEQ_LEN, shuffle=False
    )
    theirs = tokenizer(texts, truncation=True, max_length=SEQ_LEN)["input_ids"]
    rows = {"ours": rows_of(ours), "theirs": theirs}
    dist.destroy_process_group()
    return rows


report([[share(n, rank, size) for rank in range(size)] for n, size in json.loads(plans)])
