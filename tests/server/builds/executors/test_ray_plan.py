"""What a Ray worker is told of a build. The tests on a real cluster are in tests/ray."""

import pickle

from calibfeed import Recipe
from calibfeed_server.builds.executors.ray_cluster import pickled_for_ray
from calibfeed_server.compat.table import RULES
from calibfeed_server.pipeline.mapping import Mapper
from calibfeed_server.pipeline.plan import Input, chunks, make_plan
from calibfeed_server.sources.opening import open_records
from harness.sources import Bench, jsonl
from harness.tables import word_tokenizer
from harness.traced_builds import numbered_rows, numbered_texts
from harness.web import WebServer


def test_a_urls_secrets_are_not_sent_and_not_needed(tmp_path):
    with WebServer() as site:
        site.pages["/a.jsonl"] = jsonl(numbered_texts(5))
        url = site.url.replace("://", "://user:s3cr3t@") + "/a.jsonl?signature=s3cr3t"
        bench = Bench(tmp_path / "server", allow_url=(site.url,))
        source = bench.resolve(url)
    recipe = Recipe(url, tokenizer="unused", num_samples=None, shuffle=False)
    tokenizer, rules = word_tokenizer(bos=True, eos=True), RULES[None](source)
    with open_records(source, bench.access, tmp_path, recipe, rules) as stream:
        inputs = [Input(source.source, stream, rules)]
        plan = make_plan(recipe, inputs, tokenizer.vocab_size, bench.access.settings)
        (chunk,) = map(Mapper(plan, tokenizer).self_contained, chunks(0, stream, None))
    assert b"s3cr3t" in pickle.dumps(plan)
    sent = [pickled_for_ray(plan), pickle.dumps(chunk)]
    assert b"s3cr3t" not in b"".join(sent)

    plan, chunk = map(pickle.loads, sent)
    worker = Bench(tmp_path / "worker")
    mapped = Mapper(plan, tokenizer, (worker.access, worker.folder))(chunk)
    assert [ids.tolist() for ids in mapped.samples.each()] == numbered_rows(5)
