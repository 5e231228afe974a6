"""Each example runs its real package. Equal data gives equal weights, and other data others."""

import json
import random
from pathlib import Path

import pytest

from harness.models import BERT, reference
from harness.programs import ROOT
from harness.quantizers import Quantizer


@pytest.fixture(scope="session")
def small_encoder(tmp_path_factory):
    from transformers import AutoModel

    folder = tmp_path_factory.mktemp("encoder")
    AutoModel.from_pretrained(BERT, num_hidden_layers=2).save_pretrained(folder)
    reference(BERT).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("name", "model", "weights"),
    [
        ("mlx-lm", "small_model", "model.safetensors"),
        ("onnxruntime", "small_encoder", "int8.onnx"),
        ("nncf", "small_encoder", "model.pt"),
        ("quark", "small_model", "model.safetensors"),
        ("torchao", "small_model", "model.pt"),
    ],
)
def test_the_weights_follow_the_data(name, model, weights, request, server, corpus, tmp_path):
    rng = random.Random(0)
    sums = (" + ".join(str(rng.randrange(999)) for _ in range(80)) for _ in range(64))
    (other := tmp_path / "sums.jsonl").write_text("\n".join(json.dumps(each) for each in sums))
    example = ROOT / "examples" / f"with_{name.replace('-', '_')}.py"
    arguments = (example, request.getfixturevalue(model), corpus, other)
    Quantizer(name, server, tmp_path).run(Path(__file__).parent / "three_runs.py", *arguments)
    first, again, other = (
        hash((tmp_path / run / weights).read_bytes()) for run in ("first", "again", "other")
    )
    assert first == again != other
