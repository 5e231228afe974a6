"""auto-round's own loader."""

import os

from auto_round.calib_dataset import get_dataloader
from transformers import AutoTokenizer

from benchmarks.programs.stopwatch import SEED, SEQ_LEN, TOKENIZER, job, time_loader

if __name__ == "__main__":
    # Its default forks first, which turns the tokenizer's threads off.
    os.environ["AR_DISABLE_DATASET_SUBPROCESS"] = "1"
    options, tokenizer = job(), AutoTokenizer.from_pretrained(TOKENIZER)
    time_loader(
        lambda: get_dataloader(
            tokenizer, SEQ_LEN, options["source"], SEED, bs=8, nsamples=options["num_samples"]
        )
    )
