"""Reads a Parquet file into Python's lists.

It has a process of its own, since collecting garbage takes longer in one that holds many objects.
"""

import time

import pyarrow.parquet as pq

from benchmarks.programs.stopwatch import job


def main() -> None:
    source = job()["source"]
    pq.read_table(source)  # Neither side's imports are timed.
    started = time.perf_counter()
    rows = pq.read_table(source).to_pylist()
    print("listed", time.perf_counter() - started, len(rows), flush=True)


if __name__ == "__main__":
    main()
