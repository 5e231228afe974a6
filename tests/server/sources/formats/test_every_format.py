"""What holds for every member of the table of formats. A new one needs a line in `CASES`."""

import gzip
import importlib
import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from calibfeed import Client
from calibfeed.contract.formats import EXPORT_FORMATS, FORMATS, TABLE
from calibfeed.errors import InvalidRequest
from calibfeed.recipe import Recipe, Source
from calibfeed_server.runtime.permutation import derive, permutation
from calibfeed_server.sources.formats.table import file_format
from harness.hub import parquet_bytes
from harness.models import GPT2
from harness.sources import arrow_bytes, csv_bytes, jsonl
from harness.words import served_rows

TEXTS = [f'{at} café "q", [a] 中{"x" * (at % 50)}' for at in range(300)]
ROWS = [{"text": text, "tag": "NA"} for text in TEXTS]

# The records of a file, and a function that writes them without calibfeed. A format that is only
# written has a function instead, which reads the input_ids of an export without calibfeed.
CASES = {
    "jsonl": (ROWS, jsonl),
    "json": (ROWS, lambda rows: json.dumps(rows).encode()),
    "parquet": (ROWS, lambda rows: parquet_bytes(rows, row_group_size=70)),
    "arrow": (ROWS, arrow_bytes),
    "csv": (ROWS, csv_bytes),
    "tsv": (ROWS, lambda rows: csv_bytes(rows, delimiter="\t")),
    "datasets": lambda path: importlib.import_module("datasets").load_from_disk(path)["input_ids"],
    "text": (TEXTS, lambda texts: "\n".join(texts).encode()),
    "safetensors": lambda path: load_file(path)["input_ids"].tolist(),
    "npy": lambda path: np.load(path).tolist(),
    "megatron": lambda path: np.fromfile(path, "<u2").reshape(9, -1).tolist(),
}


def case(name):
    """A file's name, its bytes and its records."""
    records, write = CASES[name]
    return f"a{TABLE[name].endings[0]}", write(records), records


@pytest.mark.parametrize("name", TABLE)
def test_a_format_has_a_case_and_the_code_that_the_table_promises(name):
    assert name in CASES, f"Add a line for {name} to CASES."
    entry, code = TABLE[name], file_format(name)
    assert bool(code.reader) == entry.read
    assert len(code.writers) == entry.written * len(entry.parts)
    assert not any(set(entry.endings) & set(TABLE[n].endings) for n in TABLE if n != name)


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
@pytest.mark.parametrize("name", FORMATS)
def test_sequence_pick_and_count_agree(bench, name, pack):
    file, data, records = case(name)
    files = {file + ".gz" * (pack is not bytes): pack(data)}
    assert bench.values(files) == records
    sample = [records[at] for at in permutation(len(records), derive(42, "records"))]
    assert bench.values(files, shuffle=True) == sample
    assert bench.values(files, split="train[-3:]") == records[-3:]
    assert bench.values(files, split="train[1:3]") == records[1:3]


@pytest.mark.parametrize("name", FORMATS)
def test_each_ending_names_the_format_and_so_does_the_option(bench, name):
    _, data, records = case(name)
    for ending in TABLE[name].endings:
        assert bench.values({f"A{ending.upper()}": data}) == records
    assert bench.values({"unnamed": data}, format=name) == records
    if file_format(name).magic:
        assert bench.values({"misnamed.csv": data}) == records


@pytest.mark.parametrize("name", FORMATS)
def test_a_file_that_is_cut_off_is_an_error_or_harms_only_its_last_record(bench, name):
    file, data, records = case(name)
    with pytest.raises(InvalidRequest, match=file):
        bench.records({f"{file}.gz": gzip.compress(data)[:-40]}, shuffle=True)
    try:
        outcome = [record.value for record in bench.records({file: data[:-40]})]
    except InvalidRequest as error:
        outcome = str(error)
    assert file in outcome if isinstance(outcome, str) else outcome[:-1] == records[:-1]


@pytest.mark.parametrize("name", EXPORT_FORMATS)
def test_an_export_holds_the_rows(server, tmp_path, name):
    def prepare(source):
        options = {"tokenizer": GPT2, "num_samples": None, "shuffle": False}
        return Client(server.address).prepare(Recipe(source, **options))

    dataset, out = (
        prepare(Source(rows=[text.replace("x", "") for text in TEXTS[:9]])),
        tmp_path / f"out{TABLE[name].endings[0]}",
    )
    dataset.export(out)
    again = served_rows(prepare(out)) if name in FORMATS else list(CASES[name](str(out)))
    assert again == served_rows(dataset)


def test_a_server_starts_without_the_code_of_any_format():
    program = "import sys, calibfeed_server.app; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    unwanted = {"pyarrow.parquet", *(f"calibfeed_server.sources.formats.{name}" for name in TABLE)}
    assert unwanted.isdisjoint(loaded)


@pytest.mark.parametrize("name", ["c4.utf8", "wiki.train.raw", "calibration_datav3.txt"])
def test_the_files_that_other_quantizers_ship_are_text(bench, name):
    assert bench.values({name: "Rain all day.\n"}) == ["Rain all day."]
