import re
import sys

import pytest

from harness.commands import run
from harness.programs import ROOT


@pytest.mark.slow
def test_the_demo_shows_two_groups_and_then_a_cache_hit():
    printed = run(sys.executable, ROOT / "examples" / "demo.py")

    shares = re.findall(r"rank (\d): rows (\[.*\]), tokens' checksum (\w+)", printed)
    first, second = str(list(range(8))), str(list(range(8, 16)))
    expected = [("0", first), ("1", first), ("2", second), ("3", second)]
    assert [(rank, rows) for rank, rows, _ in shares] == expected * 2
    one, _, other, *_ = checksums = [checksum for *_, checksum in shares]
    assert one != other
    assert checksums == [one, one, other, other] * 2
    assert re.findall(r"Builds on the server: (.*)", printed) == ["1 (cache miss)", "0 (cache hit)"]
