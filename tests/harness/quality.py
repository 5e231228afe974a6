"""Tiny models, two domains of text, a real quantizer, and scoring by a plain loop."""

import copy
import random

import numpy as np
import torch

from harness.old_packages import let_transformers_ask_for_autocast
from harness.words import VOCABULARY

DOMAINS = {"low": range(2, 10), "high": range(1000, 1008)}


def tiny_model(seed=0, **changes):
    """A random Llama of one layer, with weights large enough for its logits to vary."""
    from transformers import LlamaConfig, LlamaForCausalLM

    let_transformers_ask_for_autocast()
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 32}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.2}
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return LlamaForCausalLM(LlamaConfig(**sizes | changes)).eval()


def domain_rows(domain, count, seed=0, lengths=(16, 16)):
    rng = random.Random(f"{domain} {seed}")
    return [rng.choices(DOMAINS[domain], k=rng.randint(*lengths)) for _ in range(count)]


def quantized_head(reference, loader, pool=lambda moments: None):
    """A copy whose head is rounded as GPTQ does it: later columns make up for each one's error."""
    model = copy.deepcopy(reference)
    with torch.no_grad():
        states = torch.cat([model.model(b["input_ids"])[0].flatten(0, 1) for b in loader]).double()
        moments = states.T @ states
        pool(moments)
        moments += 0.01 * moments.diag().mean() * torch.eye(len(moments))
        spread = torch.linalg.cholesky(moments.inverse(), upper=True).float()
        weight = model.lm_head.weight
        for column in range(weight.shape[1]):
            error = weight[:, column] - (weight[:, column] / 0.1).round() * 0.1
            weight[:, column:] -= error[:, None] * spread[column, column:] / spread[column, column]
    return model


def plain_loop(model, reference, ids, mask=None, **inputs):
    """KL, agreement, loss and the reference's loss of each token, one at a time in float64."""
    with torch.no_grad():
        ours, theirs = (
            each(input_ids=torch.tensor([ids]), **inputs).logits[0].double().softmax(-1).numpy()
            for each in (model, reference)
        )
    scores = [
        [np.sum(p * np.log(p / q)), p.argmax() == q.argmax(), -np.log(q[id]), -np.log(p[id])]
        for at, (q, p, id) in enumerate(zip(ours, theirs, ids[1:], strict=False))
        if mask is None or mask[at + 1]
    ]
    return np.array(scores).reshape(-1, 4)
