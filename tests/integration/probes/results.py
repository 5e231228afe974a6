"""What the probes hand back. They run in a quantizer's environment, which has no pytest."""

import hashlib
import json
from pathlib import Path


def report(result):
    Path("result.json").write_text(json.dumps(result))


def weights_digest(model):
    import torch

    digest = hashlib.sha256()
    for name, tensor in sorted(model.state_dict().items()):
        digest.update(name.encode())
        digest.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def rows_of(batches):
    return [row for batch in batches for row in batch["input_ids"].tolist()]
