"""Quantizes a model to 4 bits with auto-round.

Usage: python with_auto_round.py MODEL SOURCE OUTPUT
"""

import sys

from auto_round import AutoRound

import calibfeed

# Small enough for a CPU. A real run takes auto-round's defaults: 128 rows of 2,048, 200 iterations.
ROWS, SEQ_LEN, BATCH_SIZE, ITERATIONS = 32, 128, 4, 8

model_id, source, output = sys.argv[1:]
# auto-round skips shorter rows without a word, so ask for full ones.
loader = calibfeed.loader(
    source, tokenizer=model_id, num_samples=ROWS, seq_len=SEQ_LEN, fit="full", batch_size=BATCH_SIZE
)
AutoRound(
    model_id,
    dataset=loader,
    nsamples=ROWS,
    seqlen=SEQ_LEN,
    batch_size=BATCH_SIZE,
    iters=ITERATIONS,
    group_size=64,
).quantize_and_save(output)
