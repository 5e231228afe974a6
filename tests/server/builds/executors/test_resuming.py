"""A build that was cut short goes on from its checkpoint, to the same bytes."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import calibfeed
from harness.jobs import prepare_request, raw_stub, raw_upload, rows_of
from harness.server import Server, wait_for
from harness.traced_builds import contents, in_order, numbered_rows

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory, trace, private_environment):
    flags = {"cores": 2, "checkpoint_seconds": 0}
    server = Server(tmp_path_factory.mktemp("resuming"), env=trace.env, **flags).start()
    yield server
    server.stop()


def checkpoints(server):
    return sorted(server.cache_dir.glob("checkpoints/*/*"))


def test_the_call_after_a_killed_server_maps_only_the_rest(server, client, trace, texts, tokenizer):
    mix = [calibfeed.Source(texts, num_samples=20), calibfeed.Source(texts, split="train[100:]")]
    recipe = in_order(mix, tokenizer, 200, fit="pack", seq_len=16, dedupe=True)
    uninterrupted = client.prepare(recipe)
    started = time.time()
    trace.order(200, cpu=0.04, hang=25)
    with ThreadPoolExecutor() as threads:
        call = threads.submit(calibfeed.Client(server.address, timeout=0).prepare, recipe)
        wait_for(lambda: {23, 24} <= {each.number for each in trace.mapped(200, started)})
        server.kill()
        with pytest.raises(calibfeed.Unavailable):
            call.result()
    assert len(checkpoints(server)) == 1

    trace.order(200)
    restarted = time.time()
    resumed = calibfeed.Client(server.start().address).prepare(recipe)
    assert contents(resumed) == contents(uninterrupted)
    again = sorted(each.number for each in trace.mapped(200, restarted))
    assert again == list(range(again[0], 38))
    assert again[0] >= 25 - 5  # Only chunks that were ahead of the fold are lost.
    assert len(server.events("build_resumed")) == 1
    assert not list(server.cache_dir.glob("checkpoints/*"))


def test_a_build_that_passes_a_limit_goes_on_and_gc_counts_its_checkpoint(
    start_server, trace, texts, tokenizer
):
    server = start_server(env=trace.env, checkpoint_seconds=0, max_table_bytes=1000)
    client = calibfeed.Client(server.address)
    for seed in (201, 202, 203):
        with pytest.raises(calibfeed.LimitExceeded, match="--max-table-bytes"):
            client.prepare(in_order(texts, tokenizer, seed, seq_len=seed))
    started = time.time()
    with pytest.raises(calibfeed.LimitExceeded):
        client.prepare(in_order(texts, tokenizer, 201, seq_len=201))
    assert len(trace.mapped(201, started)) <= 1

    old, *others = checkpoints(server)
    size = old.stat().st_size
    assert client.gc().used_bytes >= sum(path.stat().st_size for path in (old, *others))
    for path in (old, old.parent):
        os.utime(path, (0, time.time() - 4 * 86400))
    assert (client.gc().freed_bytes, checkpoints(server)) == (size, others)
    client.gc(max_bytes=0)
    assert checkpoints(server) == []


def test_a_build_that_would_fail_again_leaves_no_checkpoint(server, texts, tokenizer):
    with pytest.raises(calibfeed.NotEnoughData):
        calibfeed.Client(server.address).prepare(in_order(texts, tokenizer, 204, num_samples=2001))
    assert checkpoints(server) == []


def test_a_short_build_writes_no_checkpoint(client, traced_server, texts, tokenizer):
    assert rows_of(client.prepare(in_order(texts, tokenizer, 205))) == numbered_rows(2000)
    assert not list(traced_server.cache_dir.glob("checkpoints/*"))


def test_progress_has_the_tokens_their_rate_and_the_time_left(server, trace, texts, tokenizer):
    """Two cores map 50 rows of 5 tokens each in 0.1 s or more: at most 5,000 tokens a second."""
    trace.order(206, cpu=0.04, sleep=0.1)
    with raw_stub(server) as stub:
        files = [
            {"name": p.name, "size": p.stat().st_size, "digest": raw_upload(stub, p.read_bytes())}
            for p in tokenizer.iterdir()
        ]
        raw_upload(stub, data := texts.read_bytes())
        options = {"tokenizer": {"files": {"files": files}}, "seed": 206, "num_samples": 2000}
        news = [each.progress for each in stub.Prepare(prepare_request(data, **options))]
    timed = [each for each in news if each.HasField("seconds_left") and each.rows_kept >= 1000]
    assert timed
    for each in timed:
        assert each.tokens_kept == 5 * each.rows_kept
        assert 0 < each.tokens_per_second < 6000
        tokens_left = 5 * 2000 - each.tokens_kept
        assert each.seconds_left == pytest.approx(tokens_left / each.tokens_per_second, abs=0.3)
