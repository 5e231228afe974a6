"""Balanced shares are those of dealing the rows one by one. Saved states depend on that."""

import random

import numpy as np
import pytest

from calibfeed.contract.plan import Plan
from calibfeed_server.serving.shares import arrange, static_share


def dealt_one_by_one(lengths, size):
    longest_first = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    shares, totals = [[] for _ in range(size)], [0] * size
    for start in range(0, len(lengths), size):
        lightest_first = sorted(range(size), key=totals.__getitem__)
        for share, row in zip(lightest_first, longest_first[start : start + size], strict=False):
            shares[share].append(row)
            totals[share] += lengths[row]
    return [sorted(shares[share]) for share in lightest_first]


@pytest.mark.parametrize("longest", [1, 2, 7, 256, 257, 2048, 65_536, 65_537, 2**31 - 1])
def test_shares_are_those_of_a_plain_loop(longest):
    rng = random.Random(longest)
    for _ in range(40):
        size = rng.choice([1, 2, 3, 8, 17, 300])
        count = size * rng.randint(1, 3) + rng.choice([0, 1, size - 1, rng.randint(0, 600)])
        # Many rows are cut to the longest length, as in a real table.
        lengths = [min(longest, rng.randint(1, rng.choice([1, 3]) * longest)) for _ in range(count)]
        array = np.array(lengths, np.int64)
        order = arrange(array, Plan(layout="balanced", dp_size=size), seed=0, epoch=0)
        for rank, expected in enumerate(dealt_one_by_one(lengths, size)):
            plan = Plan(layout="balanced", dp_size=size, dp_rank=rank)
            assert static_share(order, array, plan).rows.tolist() == expected
