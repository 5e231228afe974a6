import sys

from harness.checkpoints import PROJECTIONS
from harness.commands import run
from harness.programs import ROOT


def test_the_example_observes_every_linear_layer(server, small_model, corpus):
    example = ROOT / "examples" / "forward_loop.py"
    env = {"CALIBFEED_SERVER": server.address}
    lines = run(sys.executable, example, small_model, corpus, env=env).splitlines()
    largest = dict(line.split() for line in lines)
    assert len(largest.keys() - {"lm_head"}) == PROJECTIONS
    assert all(float(value) > 0 for value in largest.values())
