"""A program ends, whatever gRPC's threads were doing at that moment."""

import subprocess
import sys

import pytest

# gRPC's thread holds a call's lock while it handles an event. This makes it slow over a cancelled
# call's last one, so that Python always ends the thread with that lock held.
SLOW_GRPC = """
import atexit, time, grpc._channel
def handle_slowly(event, state, parse, handle=grpc._channel._handle_event):
    if state.cancelled:
        time.sleep(2)
    return handle(event, state, parse)
grpc._channel._handle_event = handle_slowly
atexit.register(time.sleep, 0.3)
"""
OPENING = """
import sys, slow_grpc, calibfeed
def prepare(rows):
    options = dict(tokenizer=sys.argv[2], num_samples=None, seq_len=2048)
    source = calibfeed.Source(rows=rows)
    return calibfeed.Client(sys.argv[1]).prepare(calibfeed.Recipe(source, **options))
"""
ENDINGS = {
    "open iterator": """
batches = iter(prepare(["w4 " * 2048] * 64).numpy())
next(batches)
""",
    "interrupted build": """
def interrupt(*progress):
    raise KeyboardInterrupt
from calibfeed.prepare.progress import Progress
Progress.building = interrupt
try:
    prepare(["w5 w6"] * 5000)
except KeyboardInterrupt as error:
    kept = error
""",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_program_exits_while_grpc_still_handles_a_cancelled_call(server, words, tmp_path, ending):
    (tmp_path / "slow_grpc.py").write_text(SLOW_GRPC)
    (script := tmp_path / "program.py").write_text(OPENING + ENDINGS[ending])
    command = [sys.executable, script, server.address, words]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert (ended.returncode, "Traceback" in ended.stderr) == (0, False), ended.stderr
