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
from calibfeed.inspect.exports import export_format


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
    text for llama.cpp's imatrix.

    \b
    Examples:
      calibfeed export 3fa9 calibration.parquet
      calibfeed export 3fa9 imatrix.txt
      calibfeed export support/v3 support.calibfeed
    """
    format = export_format(out, format)
    dataset = client.dataset(id)
    dataset.export(out, format=format, overwrite=overwrite)
    if as_json:
        path = os.path.abspath(os.path.expanduser(out))
        emit_json({"id": dataset.id, "path": path, "format": format, "num_rows": dataset.num_rows})
        return
    echo(f"Wrote {counted(dataset.num_rows, 'row')} to {out}.")
    echo(_next_step(dataset, shlex.quote(out), format), err=True)


def _next_step(dataset: Dataset, out: str, format: str) -> str:
    recipe = dataset.manifest["recipe"]
    if format == BUNDLE:
        return f"To use it on another server: calibfeed import {out}"
    if format == "text":
        return f"To use it: llama-imatrix -m MODEL.gguf -f {out} --parse-special" + (
            "\nText cannot hold the loss mask." if recipe["loss_mask"] else ""
        )
    return (
        f"For the same rows: calibfeed prepare {out} --tokenizer TOKENIZER --num-samples all "
        f"--no-shuffle --seq-len {recipe['seq_len']}"
        + (f" --loss-mask {recipe['loss_mask']}" if recipe["loss_mask"] else "")
    )
