"""verify() needs neither a device nor the process group's collectives."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness.ports import free_ports
from harness.shares import numbered_rows, prepare


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.cuda)])
def test_all_ranks_are_told_without_a_collective_or_a_device(server, backend):
    table = prepare(server, numbered_rows([4] * 8))
    (port,) = free_ports(1)
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    if os.path.exists("/sys/class/net/lo"):
        env["GLOO_SOCKET_IFNAME"] = "lo"
    script = Path(__file__).with_name("verifying_rank.py")
    command = [sys.executable, script, backend, server.address, table.id]
    ranks = [
        subprocess.Popen(command, env=os.environ | env | {"RANK": rank}, stdout=subprocess.PIPE)
        for rank in "01"
    ]
    try:
        seen = [json.loads(rank.communicate(timeout=300)[0]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    refusal = (
        "The ranks disagree. batch_size is 1 on rank 0 and 2 on rank 1; it must be the same on all."
    )
    assert seen == [{"refusal": refusal, "cuda": False, "collectives": 0}] * 2
