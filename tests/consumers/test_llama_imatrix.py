"""The real llama-imatrix measures what a forward pass on the table's rows does."""

import json
import os
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import calibfeed
from harness.commands import run
from harness.gguf_models import write_gguf
from harness.programs import ROOT, program
from harness.words import served_rows

# Cuts fall inside words, characters and runs of spaces. A backslash must not become an escape.
HARD = "鬱蒼とした森 🙂 C:\\new\\table {n}        indentation\n\n\nunbelievably " * 40


@pytest.mark.parametrize("hard", [False, True])
def test_each_chunk_is_a_row(server, small_model, corpus, tmp_path, hard):
    if hard:
        corpus = tmp_path / "hard.jsonl"
        corpus.write_text("\n".join(json.dumps(HARD.format(n=n)) for n in range(9)))
    model = AutoModelForCausalLM.from_pretrained(small_model)
    weights, out = write_gguf(model, small_model, tmp_path / "float.gguf"), tmp_path / "out"
    folders = [Path(sys.executable).parent, Path(program("llama-imatrix", "llama-cpp")).parent]
    env = {"CALIBFEED_SERVER": server.address}
    env["PATH"] = os.pathsep.join([*map(str, folders), os.environ["PATH"]])
    run("sh", ROOT / "examples/with_llama_imatrix.sh", small_model, weights, corpus, out, env=env)
    assert (out / "model.gguf").stat().st_size < weights.stat().st_size / 3

    recipe = calibfeed.Recipe(
        corpus, tokenizer=small_model, num_samples=16, seq_len=256, fit="pack"
    )
    rows = np.array(served_rows(calibfeed.Client(server.address).prepare(recipe)))
    flags = ("-m", weights, "-f", out / "rows.txt", "--ids", "--no-escape", "--log-disable")
    *tokens, _newline = json.loads(run("llama-tokenize", *flags, env=env))
    chunks = np.array(tokens).reshape(rows.shape)
    # Only a row that starts inside a character or a word may get other tokens before its end.
    assert hard or (chunks == rows).mean() > 0.99
    for chunk, row in zip(chunks, rows, strict=True):
        middle = row[8:-8].tobytes()
        assert middle in chunk.tobytes()

    seen = []
    layer = model.model.layers[1].mlp.down_proj
    layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].square().sum((0, 1))))
    with torch.no_grad():
        model.model(torch.from_numpy(chunks))
    measured = {each.name: each.data for each in gguf.GGUFReader(out / "imatrix.gguf").tensors}
    assert measured["blk.1.ffn_down.weight.counts"].item() == rows.size
    np.testing.assert_allclose(
        measured["blk.1.ffn_down.weight.in_sum2"].ravel(), seen[0], rtol=0.01
    )
