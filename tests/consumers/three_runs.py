"""Runs an example on one source, on it again, and on another, and pays for its imports once."""

import runpy
import sys

example, model, source, other = sys.argv[1:]
for given, output in ((source, "first"), (source, "again"), (other, "other")):
    sys.argv = [example, model, given, output]
    runpy.run_path(example, run_name="__main__")
