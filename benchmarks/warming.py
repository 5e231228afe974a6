"""Brings a server to "running, tokenizer loaded" with text that no benchmark uses."""

import calibfeed
from benchmarks.programs.stopwatch import TOKENIZER


def load_tokenizer(server: str | None) -> None:
    chat = [{"role": "user", "content": "Ready?"}, {"role": "assistant", "content": "Ready."}]
    source = calibfeed.Source(rows=[{"messages": chat}])
    with calibfeed.Client(server) as client:
        client.prepare(calibfeed.Recipe(source, tokenizer=TOKENIZER, num_samples=1))
