"""One rank of a job in a container. It needs the client alone, not even torch.

It reads CALIBFEED_SERVER, CALIBFEED_AUTH_TOKEN, RANK and WORLD_SIZE.
"""

import os
from pydoc_data.topics import topics

import calibfeed

recipe = calibfeed.Recipe(
    calibfeed.Source(rows=list(topics.values())),  # Python's own manual.
    tokenizer="openai-community/gpt2",
    num_samples=16,
    seq_len=256,
    fit="pack",
)
with calibfeed.Client() as client:
    dataset = client.prepare(recipe)
    # Every two ranks hold one copy of a model, and so get the same batches.
    batches = dataset.numpy(batch_size=4, group_size=2, extra_columns=["row_id"])
    rows = [row for batch in batches for row in batch["row_id"].flatten().tolist()]
print(f"rank {os.environ.get('RANK', 0)}: rows {rows} of data set {dataset.id}")
