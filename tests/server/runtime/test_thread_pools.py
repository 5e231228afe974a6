import json
import os
import subprocess
import sys

from calibfeed_server.builds.environment import thread_limits
from harness.models import GPT2, reference

TEXTS = ["One text.", "", "And another, of  12 words or fewer. " * 100] * 200

ENCODE = """
import json, sys, time
import tokenizers
from calibfeed_server.pipeline.tokenizer.fast_engine import load_fast_engine
from calibfeed_server.runtime.thread_pools import POOLS

definition, texts = json.load(sys.stdin)
backend = tokenizers.Tokenizer.from_str(definition)
slow = lambda texts: [each.ids for each in backend.encode_batch(texts)]
fast = load_fast_engine(definition, slow).agreement.rows
for resting, encode in ((True, fast), (True, slow), (False, slow)):
    POOLS.rest(resting)
    whole, own = time.process_time(), time.thread_time()
    rows = encode(texts)
    share = (time.thread_time() - own) / (time.process_time() - whole)
    print(json.dumps([share, [list(map(int, row)) for row in rows]]))
"""


def test_while_the_pools_rest_the_calling_thread_does_all_the_encoding():
    given = json.dumps([reference(GPT2).backend_tokenizer.to_str(), TEXTS])
    env = os.environ | thread_limits(4)
    said = subprocess.check_output([sys.executable, "-c", ENCODE], input=given, env=env, text=True)
    shares, rows = zip(*map(json.loads, said.splitlines()), strict=True)
    assert list(rows) == [reference(GPT2)(TEXTS)["input_ids"]] * 3
    assert [share > 0.9 for share in shares] == [True, True, False]
