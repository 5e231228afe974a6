import random

import numpy as np

from calibfeed.contract.plan import TAILS, Plan
from calibfeed_server.serving.live import rows_for_batch, strided_part
from calibfeed_server.serving.shares import static_share


def test_what_is_served_while_a_table_grows_is_the_static_share_of_its_end():
    rng = random.Random(0)
    for _ in range(500):
        size, total = rng.randint(1, 5), rng.randint(1, 60)
        options = {"batch_size": rng.randint(1, 4), "tail": rng.choice(TAILS), "layout": "strided"}
        plan, offset = Plan(dp_size=size, dp_rank=rng.randrange(size), **options), 0
        if rng.random() < 0.3:
            offset = rng.randint(0, total)
        growth = [(rows, False) for rows in sorted(rng.choices(range(total + 1), k=6))]
        served, repeats = [], 0
        for rows, ended in [*growth, (total, True)]:
            while True:
                step = plan.batches(len(served))
                part = strided_part(plan, offset, step, rng.randint(1, 3), rows, ended)
                is_full = rows >= rows_for_batch(plan, offset, step)
                assert ended or bool(len(part.rows)) == is_full
                if not len(part.rows):
                    break
                assert part.rows.max() < rows
                served, repeats = served + part.rows.tolist(), repeats + part.repeats
        expected = static_share(np.arange(total), np.ones(total, np.int64), plan, offset)
        assert (served, repeats) == (expected.rows.tolist(), expected.repeats)
