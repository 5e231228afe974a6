"""`calibfeed export`"""

import os
import shlex

import click

from calibfeed.cli.output import echo, emit_json
from calibfeed.cli.shared_options import client_command
from calibfeed.client import Client
from calibfeed.contract.formats import BUNDLE, EXPORTS
from calibfeed.contract.plurals import counted
from calibfeed.dataset import Dataset
from calibfeed.inspect.exports import export_format, export_paths


@client_command
@click.argument("id")
@click.argument("out")
@click.option("--format", type=click.Choice(list(EXPORTS)), help="Default: from OUT's ending.")
@click.option("--overwrite", is_flag=True, help="Replace OUT if it exists.")
def export(
    client: Client, id: str, out: str, format: str | None, overwrite: bool, as_json: bool
) -> None:
    """Write a table for other tools or servers. ID may be a name or a unique prefix.

    OUT.calibfeed holds everything, for `calibfeed import`. OUT.jsonl and OUT.parquet hold
    input_ids. A name without an ending becomes a folder for datasets.load_from_disk. OUT.txt is
    text for llama.cpp's imatrix, OUT.safetensors is for exllamav3, and OUT.npy is one array.
    OUT.bin, or any stem with --format megatron, becomes Megatron's .bin and .idx.

    \b
    Examples:
      calibfeed export 3fa9 calibration.parquet
      calibfeed export 3fa9 imatrix.txt
      calibfeed export support/v3 support.calibfeed
    """
    format = export_format(out, format)
    dataset = client.dataset(id)
    dataset.export(out, format=format, overwrite=overwrite)
    paths = export_paths(out, format)
    if as_json:
        path = os.path.abspath(os.path.expanduser(paths[0]))
        emit_json({"id": dataset.id, "path": path, "format": format, "num_rows": dataset.num_rows})
        return
    echo(f"Wrote {counted(dataset.num_rows, 'row')} to {' and '.join(paths)}.")
    echo(_next_step(dataset, paths[0], format), err=True)


def _next_step(dataset: Dataset, path: str, format: str) -> str:
    recipe, out = dataset.manifest["recipe"], shlex.quote(path)
    if format == BUNDLE:
        return f"To use it on another server: calibfeed import {out}"
    chunk = f" -c {recipe['seq_len']}"
    if dataset.report["tokens"] < dataset.num_rows * recipe["seq_len"]:
        chunk = "\nIts chunks will cut through rows, since not all are full. Use fit='pack'."
    elif dataset.manifest["model"].get("eos_token_id") is None:
        chunk = "\nIts chunks will cut through rows, since the tokenizer has no EOS to part them."
    uses = {
        "text": f"llama-imatrix -m MODEL.gguf -f {out} --parse-special{chunk}",
        "safetensors": f"--cal_data {out}, for exllamav3's convert.py",
        "npy": f"numpy.load({path!r})",
        "megatron": f"--data-path {shlex.quote(path.removesuffix('.bin'))}, for Megatron",
    }
    if format in uses:
        lost = "\nThis format cannot hold the loss mask." * bool(recipe["loss_mask"])
        return f"To use it: {uses[format]}{lost}"
    return (
        f"For the same rows: calibfeed prepare {out} --tokenizer TOKENIZER --num-samples all "
        f"--no-shuffle --seq-len {recipe['seq_len']}"
        + (f" --loss-mask {recipe['loss_mask']}" if recipe["loss_mask"] else "")
    )
