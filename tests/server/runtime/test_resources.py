import os
import sys

import pytest

from calibfeed_server.runtime.resources import available_cores, memory_limit
from harness.commands import run

V1 = {"cpu,cpuacct/cpu.cfs_period_us": "100000\n"}


def system(root, groups, files):
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (named | {"proc/self/cgroup": groups}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000\n"}, 64),
        ("0::/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/", {"cpu.max": "9000000 100000\n"}, 64),
        ("0::/a/b", {"a/cpu.max": "400000 100000\n", "a/b/cpu.max": "max 100000\n"}, 4),
        ("4:memory:/x\n3:cpu,cpuacct:/x", V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "200000\n"}, 2),
        ("3:cpu,cpuacct:/", V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, 64),
        ("", {}, 64),
    ],
)
def test_a_quota_lowers_the_cores_of_the_affinity(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    assert available_cores(system(tmp_path, groups, files)) == cores


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        ("0::/", {"memory.max": "max\n"}, None),
        ("0::/a/b", {"a/memory.max": "4096\n", "a/b/memory.max": "8192\n"}, 4096),
        ("4:memory:/x\n3:cpu:/x", {"memory/x/memory.limit_in_bytes": "1024\n"}, 1024),
        ("", {}, None),
    ],
)
def test_the_memory_limit_is_the_least_of_the_groups(tmp_path, groups, files, limit):
    assert memory_limit(system(tmp_path, groups, files)) == limit


@pytest.mark.parametrize(
    ("limit", "workers", "mebibytes"), [(None, 2, 8192), (2**30, 1, 768), (6 * 2**30, 2, 4608)]
)
def test_the_flags_defaults_follow_the_memory_limit(limit, workers, mebibytes):
    program = f"""
from calibfeed_server.runtime import resources
resources.memory_limit = lambda: {limit}
from calibfeed_server.__main__ import main
given = main.make_context("serve", []).params
print(given["workers"], given["max_build_memory"] // 2**20)
"""
    assert run(sys.executable, "-c", program).split() == [str(workers), str(mebibytes)]
