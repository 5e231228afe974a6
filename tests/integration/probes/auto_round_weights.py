"""auto-round's weights from its own string and loader, from ours, and from other rows."""

import sys

from auto_round import AutoRound
from auto_round.calib_dataset import get_dataloader
from results import report, weights_digest
from transformers import AutoTokenizer

import calibfeed

SAMPLE = {"nsamples": 8, "seqlen": 64}

model_id, spec = sys.argv[1:]


def our_loader(seed):
    recipe = calibfeed.Recipe.from_auto_round(spec, tokenizer=model_id, seed=seed, **SAMPLE)
    with calibfeed.Client() as client:
        return client.prepare(recipe).loader(batch_size=4)


def quantized(dataset):
    # With fewer iterations or smaller steps, any data gives the same weights.
    tuning = {"iters": 8, "lr": 5e-3, "group_size": 64, "batch_size": 4, "seed": 42}
    model, _ = AutoRound(model_id, dataset=dataset, **SAMPLE, **tuning).quantize()
    return weights_digest(model)


def without_masks(loader):
    """With any loader, but not with a string, auto-round masks each row's last token."""
    return [{**batch, "attention_mask": None} for batch in loader]


tokenizer = AutoTokenizer.from_pretrained(model_id)
report(
    {
        "its string": quantized(spec),
        "ours without masks": quantized(without_masks(our_loader(seed=42))),
        "its loader": quantized(get_dataloader(tokenizer, dataset_name=spec, bs=4, **SAMPLE)),
        "ours": quantized(our_loader(seed=42)),
        "other rows": quantized(our_loader(seed=7)),
    }
)
