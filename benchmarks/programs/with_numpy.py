"""A job without torch, on an embedded server."""

import calibfeed
from benchmarks.programs.stopwatch import job, time_loader

if __name__ == "__main__":
    time_loader(lambda: calibfeed.Client().prepare(calibfeed.Recipe(**job())).numpy())
