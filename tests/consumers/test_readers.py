"""Exports are read back by their consumers' own code."""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

import calibfeed
from harness.commands import run
from harness.models import SMOL, XLMR
from harness.programs import program
from harness.words import served_rows

READ_MEGATRON = """
import json, sys
from megatron.core.datasets.indexed_dataset import IndexedDataset
data = IndexedDataset(sys.argv[1])
rows = [row.tolist() for row in data[:]]
print(json.dumps([rows, data.document_indices.tolist(), data[0].dtype.name]))
"""


def prepare(server, corpus, tokenizer):
    recipe = calibfeed.Recipe(corpus, tokenizer=tokenizer, num_samples=40, seq_len=2048)
    dataset = calibfeed.Client(server.address).prepare(recipe)
    assert len(set(map(len, served_rows(dataset)))) > 1
    return dataset


@pytest.mark.parametrize(("tokenizer", "kind"), [(SMOL, "uint16"), (XLMR, "int32")])
def test_megatron_reads_each_row_as_a_document(server, corpus, tmp_path, tokenizer, kind):
    dataset = prepare(server, corpus, tokenizer)
    dataset.export(tmp_path / "rows", format="megatron")
    printed = run(program("python", "megatron"), "-c", READ_MEGATRON, tmp_path / "rows")
    assert json.loads(printed.splitlines()[-1]) == [served_rows(dataset), list(range(41)), kind]


def test_exllamav3_reads_the_rows_without_their_padding(server, corpus, tmp_path):
    """Its reader is loaded by its path, since importing the package compiles CUDA code."""
    environment = Path(program("python", "exllamav3")).parents[1]
    [path] = environment.rglob("exllamav3/conversion/calibration_data.py")
    dataset = prepare(server, corpus, SMOL)
    dataset.export(out := tmp_path / "rows.safetensors")
    options = {"cal_data": str(out), "cal_rows": 40, "cal_cols": 2048}
    rows = runpy.run_path(str(path))["get_file_calibration"](
        options, SimpleNamespace(actual_vocab_size=dataset.manifest["model"]["vocab_size"])
    )
    assert [row[0].tolist() for row in rows] == served_rows(dataset)
