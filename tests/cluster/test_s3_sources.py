import collections
import random
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from calibfeed import Client
from calibfeed.errors import InvalidRequest, LimitExceeded, NotFound, Unauthorized, Unavailable
from calibfeed.generation.prompts import Prompts
from calibfeed_server.sources.kinds.s3 import StoredObject
from harness.cluster import Relay
from harness.hub import parquet_bytes
from harness.jobs import all_of, rows_of
from harness.sources import Bench, files_in, jsonl
from harness.tables import turns
from harness.traced_builds import Trace, in_order, numbered_texts, write_tokenizer
from harness.web import Reply, WebServer

pytestmark = pytest.mark.slow


@pytest.fixture
def place(s3, tmp_path, monkeypatch):
    """An address, a client for it, and a server's sources that may read under its `open`."""
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    url, store = s3.new_prefix()
    return url, store, Bench(tmp_path, allow_url=("https://127.0.0.1:1/open", f"{url}/open"))


def test_an_object_a_folder_and_a_glob_are_read(place):
    url, store, bench = place
    for name in ("a", "set/train-0", "set/test-0", "set/deep/train-1", "set/.hidden", "set2/x"):
        store.put(f"open/{name}.jsonl", jsonl([name]))
    store.put("open/set/_SUCCESS", b"")
    assert bench.both_ways(f"{url}/open/a.jsonl") == ["a"]
    assert bench.values(f"{url}/open/set/") == ["set/deep/train-1", "set/test-0", "set/train-0"]
    assert bench.values(f"{url}/open/set", split="test") == ["set/test-0"]
    assert bench.values(f"{url}/open/*/train-?.jsonl") == ["set/train-0"]
    assert bench.values(f"{url}/open/**/train*") == ["set/deep/train-1", "set/train-0"]
    with pytest.raises(NotFound, match="names no object"):
        bench.resolve(f"{url}/open/missing")


def test_many_shards_are_read_in_part(place):
    url, store, bench = place
    size = 0
    for shard in range(20):
        noise = random.Random(shard)
        rows = [{"text": f"{shard}:{at}:{noise.randbytes(200).hex()}"} for at in range(2000)]
        data = parquet_bytes(rows, row_group_size=100)
        store.put(f"open/{shard:02}.parquet", data)
        size += len(data)
    frugal = bench.having(allow_url=(url,), max_upload_bytes=size // 5)
    records = frugal.records(f"{url}/open", 512, shuffle=True)
    assert all(r.value["text"].startswith(f"{r.file}:{r.index}:") for r in records)
    assert list(collections.Counter(r.file for r in records).values()) == [32] * 16
    with pytest.raises(LimitExceeded, match="--max-upload-bytes"):
        frugal.records(f"{url}/open")


def test_the_id_follows_the_bytes_and_a_changed_object_is_never_read_under_the_old_one(place):
    url, store, bench = place
    for name in ("a", "b"):
        store.put(f"open/{name}.jsonl", jsonl(["old"]))
    before = bench.resolve(f"{url}/open/a.jsonl")
    assert bench.resolve(f"{url}/open/b.jsonl").identity == before.identity
    store.put("open/a.jsonl", jsonl(["new"]))
    with pytest.raises(InvalidRequest, match="has changed"):
        bench.read(before)
    assert bench.resolve(f"{url}/open/a.jsonl").identity != before.identity
    assert bench.values(f"{url}/open/a.jsonl") == ["new"]


def test_the_resolved_source_demands_the_objects_that_were_read(place):
    url, store, bench = place
    eager = bench.having(allow_url=(url,), revision_seconds=0)
    store.put("open/a.jsonl", jsonl(["old"]))
    first = eager.resolve(f"{url}/open")
    revision = first.exact.revision
    assert eager.resolve(f"{url}/open", revision=revision).identity == first.identity
    for name in ("b", "a"):
        store.put(f"open/{name}.jsonl", jsonl(["new"]))
        with pytest.raises(InvalidRequest, match=f"has changed.*not {revision}"):
            eager.resolve(f"{url}/open", revision=revision)


def test_an_etag_that_is_no_hash_does_not_make_two_objects_one():
    one, other = (StoredObject("s3://bucket/x", key, 5, '"1-5"') for key in "ab")
    assert one.digest != other.digest


def test_only_allowed_prefixes_are_read(place):
    url, store, bench = place
    for name in ("open/a", "open-not/a", "shut/a"):
        store.put(f"{name}.jsonl", jsonl([name]))
    for path in ("shut", "open-not", "open*", "open?not", "open#x", "*", "", "open/%2e%2e/shut"):
        with pytest.raises(Unauthorized, match="--allow-url"):
            bench.resolve(f"{url}/{path}")
    with_keys = url.replace("://", "://key:SEC/RET@")
    for address in (f"{url}/open/../shut", f"{url}/open//a.jsonl", f"{with_keys}/open"):
        with pytest.raises(InvalidRequest, match="s3://BUCKET/PATH") as raised:
            bench.resolve(address)
        assert "RET" not in str(raised.value)
    with pytest.raises(Unauthorized):
        bench.resolve(f"{url.replace('s3', 'https', 1)}/open/a.jsonl")
    assert bench.having(embedded=True).values(f"{url}/shut") == ["shut/a"]
    with WebServer() as site, pytest.raises(InvalidRequest, match="not HTTP"):
        site.pages["/a.jsonl"] = Reply(status=302, headers={"Location": f"{url}/open/a.jsonl"})
        bench.having(allow_url=(site.url, url)).resolve(f"{site.url}/a.jsonl")


def test_a_listing_outlives_the_store_with_a_note(place, s3, monkeypatch):
    url, store, bench = place
    store.put("open/a.jsonl", jsonl(["a"]))
    relay = Relay(s3.port).up()
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.env_through(relay.port)["AWS_ENDPOINT_URL"])
    try:
        before = bench.resolve(f"{url}/open")
    finally:
        relay.down()
    assert bench.resolve(f"{url}/open") == before
    after = bench.having(allow_url=(url,), revision_seconds=0).resolve(f"{url}/open")
    assert after.identity == before.identity
    assert "not checked" in after.notes[0]
    with pytest.raises(Unavailable):
        bench.read(after)


def test_a_server_builds_from_objects(s3, start_server):
    url, store = s3.new_prefix()
    rows = [[at, at + 1] for at in range(100, 110)]
    store.put("a.jsonl", jsonl({"input_ids": row} for row in rows[:4]))
    store.put("b.parquet", parquet_bytes([{"input_ids": row} for row in rows[4:]]))
    with Client(start_server(env=s3.env, allow_url=url).address) as client:
        assert rows_of(client.prepare(all_of(url))) == rows


def test_prompts_on_s3_are_read_beside_a_large_build_from_there(s3, start_server, tmp_path):
    """A copy of that build's worker would wait for ever for the threads of its S3 client."""
    url, store = s3.new_prefix()
    store.put("chats.jsonl", jsonl([{"messages": turns("w1", "w2")}]))
    store.put("texts.jsonl", jsonl(numbered_texts(2000)))
    trace, tokenizer = Trace(tmp_path / "trace"), write_tokenizer(tmp_path / "tokenizer")
    flags = {"workers": 1, "cores": 1, "max_stall_seconds": 40}
    client = Client(start_server(env=s3.env | trace.env, allow_url=url, **flags).address)
    table = client.prepare(in_order(f"{url}/chats.jsonl", tokenizer, 1))
    trace.order(2, sleep=0.5)
    with ThreadPoolExecutor() as threads, tempfile.TemporaryFile() as file:
        large = threads.submit(client.prepare, in_order(f"{url}/texts.jsonl", tokenizer, 2))
        trace.wait_for_chunks(2, 3)
        try:
            prompts = [prompt.record for prompt in Prompts(table, file)]
        finally:
            trace.order(2)
        assert large.result().num_rows == 2000
    assert prompts == [{"messages": turns("w1")}]


def test_files_that_are_not_read_do_not_change_the_sample(place, tmp_path):
    import datasets

    url, store, bench = place
    split = datasets.Dataset.from_dict({"text": [str(at) for at in range(300)]})
    splits = datasets.DatasetDict(dict.fromkeys(["train", "a", "b", "c"], split))
    splits.save_to_disk(tmp_path / "saved")
    for name, data in files_in(tmp_path / "saved").items():
        store.put(f"open/{name}", data)
    whole, alone = f"{url}/open", f"{url}/open/train"
    assert bench.resolve(whole).identity == bench.resolve(alone).identity
    assert bench.values(whole, 20, shuffle=True) == bench.values(alone, 20, shuffle=True)
