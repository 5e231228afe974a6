"""Writes in whole blocks, and the memory that they are made from."""

import mmap
import random
import re
from pathlib import Path

import numpy as np
import pytest

from calibfeed_server.store.live.durable_writes import BlockWriter, memory_for_write

KIB, MIB = 1024, 1024**2


def address(memory):
    return np.frombuffer(memory, np.uint8).ctypes.data


def asks_for_huge_pages(memory):
    """Whether the kernel has marked the mapping that holds this memory for huge pages."""
    mappings = r"^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:(.*?)$"
    found = re.findall(mappings, Path("/proc/self/smaps").read_text(), re.M | re.S)
    [flags] = [each for low, high, each in found if int(low, 16) <= address(memory) < int(high, 16)]
    return "hg" in flags.split()


@pytest.mark.parametrize("advice", ["taken", "refused", "unknown"])
def test_writes_that_grow_and_shrink_reach_the_file_with_zeros_between(
    tmp_path, monkeypatch, advice
):
    if advice == "refused":  # As by a kernel that was built without huge pages.
        monkeypatch.setattr(mmap, "MADV_HUGEPAGE", -1, raising=False)
    elif advice == "unknown":  # As on macOS.
        monkeypatch.delattr(mmap, "MADV_HUGEPAGE", raising=False)
    (path := tmp_path / "log").touch()
    writer, generator, expected = BlockWriter(str(path)), random.Random(0), b""
    for size in (9, 64 * KIB, 64 * KIB + 1, 100, 2 * MIB, 2 * MIB + 8, 300_000, 9):
        data = generator.randbytes(size)
        writer.write(data[:8], data[8:], len(expected))
        expected += data + bytes(-size % 4096)
    writer.close()
    assert path.read_bytes() == expected


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="There are no huge pages."
)
def test_only_a_large_write_asks_for_huge_pages():
    assert not asks_for_huge_pages(memory_for_write(64 * KIB))
    for size, whole in ((64 * KIB + 1, 2 * MIB), (2 * MIB, 2 * MIB), (2 * MIB + 1, 4 * MIB)):
        memory = memory_for_write(size)
        assert asks_for_huge_pages(memory)
        assert (len(memory), address(memory) % (2 * MIB)) == (whole, 0)
