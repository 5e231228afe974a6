"""Runs the real quantizers, each in its own environment, on a small real model."""

import json

import pytest

from harness.commands import run
from harness.manual import write_corpus
from harness.models import SMOL, reference
from harness.programs import ROOT, program


class Quantizer:
    """Runs scripts in the environment of one quantizer, against the tests' server."""

    def __init__(self, name, server, folder):
        self.python = program("python", environment=name)
        self.folder = folder
        self.env = {
            "CALIBFEED_SERVER": server.address,
            "HF_DATASETS_CACHE": str(folder / "datasets"),
            "OMP_NUM_THREADS": "1",
            # Compiling takes minutes on a CPU, and has nothing to do with the data.
            "TORCHDYNAMO_DISABLE": "1",
        }

    def run(self, *arguments):
        return run(self.python, *arguments, env=self.env, cwd=self.folder)

    def example(self, name, *arguments, launcher=()):
        return self.run(*launcher, ROOT / "examples" / name, *arguments)

    def probe(self, name, *arguments):
        """Runs one of probes/, which writes what it saw to result.json."""
        self.run(ROOT / "tests/integration/probes" / name, *arguments)
        return json.loads((self.folder / "result.json").read_text())


@pytest.fixture
def quantizer(request, server, tmp_path):
    """The quantizer that the test's module names in ENVIRONMENT."""
    return Quantizer(request.module.ENVIRONMENT, server, tmp_path)


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """The first two layers of a real model, with its tokenizer."""
    from transformers import AutoModelForCausalLM

    folder = tmp_path_factory.mktemp("two-layers")
    model = AutoModelForCausalLM.from_pretrained(SMOL, num_hidden_layers=2, dtype="float32")
    model.save_pretrained(folder)
    reference(SMOL).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus") / "corpus.jsonl")
