"""Tables whose rows say which row they are, and ways to compare what ranks receive."""

import os
import sys
import uuid

import calibfeed
from harness.commands import run
from harness.models import SMOL
from harness.ports import free_ports

FIRST_ID = 100
SMOL_PAD = 2


def numbered_rows(lengths):
    """Row `i` begins with the token FIRST_ID + i, and no two neighbours in it are equal."""
    return [
        [FIRST_ID + (row + 7 * at) % 40_000 for at in range(length)]
        for row, length in enumerate(lengths)
    ]


def recipe_of(rows, **options):
    """`rows` are lists of ids, or whole records. The table holds them in this order."""
    records = [row if isinstance(row, dict) else {"input_ids": row} for row in rows]
    options = {"tokenizer": SMOL, "num_samples": None, "shuffle": False, **options}
    return calibfeed.Recipe(calibfeed.Source(rows=records), **options)


def prepare(server, rows, *, timeout=None, **options):
    with calibfeed.Client(server.address, timeout=timeout) as client:
        return client.prepare(recipe_of(rows, **options))


def plain(batches):
    return [{name: values.tolist() for name, values in batch.items()} for batch in batches]


def numbers(batches):
    """Each batch's row numbers, read from the tokens. Rows must not be padded on the left."""
    return [[int(row[0]) - FIRST_ID for row in batch["input_ids"]] for batch in batches]


def flat(lists):
    return [item for items in lists for item in items]


def dynamic(**options):
    """The options of a job that no other test knows."""
    return {"layout": "dynamic", "job": uuid.uuid4().hex, **options}


def torchrun(ranks, script, *arguments, env=None):
    """Runs a script under torchrun, with a static rendezvous on loopback."""
    (port,) = free_ports(1)
    return run(
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
        *("--master-addr=127.0.0.1", f"--master-port={port}", script, *arguments),
        env={"OMP_NUM_THREADS": "1", **_loopback_gloo(), **(env or {})},
    )


def _loopback_gloo():
    return {"GLOO_SOCKET_IFNAME": "lo"} if os.path.exists("/sys/class/net/lo") else {}
