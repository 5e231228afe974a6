"""Builds on a real Ray cluster of two nodes. The last tests kill its nodes."""

import gzip
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import psutil
import pytest

import calibfeed
from harness.hub import parquet_bytes
from harness.jobs import python_hook, rows_of
from harness.media import chat, image_bytes, picture, qwen_vl, shown
from harness.ray_cluster import CLIENT_PORT, HEAD, all_cpus_taken
from harness.server import wait_for
from harness.sources import jsonl
from harness.traced_builds import (
    contents,
    in_order,
    numbered_rows,
    numbered_texts,
    random_recipes,
    write_lines,
)

pytestmark = pytest.mark.slow


def prepare(server, recipe):
    with calibfeed.Client(server.address, timeout=0) as client:
        return contents(client.prepare(recipe))


def shards(records, count=4):
    size = len(records) // count
    parts = (records[at : at + size] for at in range(0, len(records), size))
    return {f"{n}.parquet": parquet_bytes(part, row_group_size=100) for n, part in enumerate(parts)}


def heavy(records):
    """The records with a column of noise, which makes a file of them too large to fetch at once."""
    noise = random.Random(0)
    return [record | {"noise": noise.randbytes(1500).hex()} for record in records]


def publish(site, name, files):
    """Puts a gated data set on both Hubs. Each opens it only for its own side's token."""
    for hub, token in ((site.nodes_hub, "hf_of_the_nodes"), (site.servers_hub, "hf_of_the_server")):
        hub.publish(name, files)
        hub.gated[name] = token
    return f"hf://{name}"


def test_bytes_and_report_are_those_of_a_local_build(site, servers, tmp_path):
    """The files are the caller's, so they reach the workers through Ray."""
    for recipe in random_recipes(tmp_path, site.tokenizer, 6):
        expected, started = prepare(servers.local, recipe), time.time()
        assert prepare(servers.on_node, recipe) == expected
        mapped = site.trace.mapped(recipe.seed, started)
        assert mapped and all(each.node for each in mapped)
        assert {site.trace.loads()[each.pid] for each in mapped} == {1}
    libraries = psutil.Process(servers.on_node.process.pid).memory_maps()
    assert not [each.path for each in libraries if "/site-packages/ray/" in each.path]


def test_images_reach_the_workers_and_give_the_same_table(site, servers, tmp_path):
    qwen_vl(tmp_path / "processor", site.tokenizer)
    for number in range(6):
        picture(number, 48, 48).save(tmp_path / f"{number}.png")
    chats = [{"messages": chat([shown(f"{n}.png"), "w1"], [" w2 "])} for n in range(6)]
    recipe = in_order(write_lines(tmp_path / "chats.jsonl", chats), tmp_path / "processor", 17)
    expected, started = prepare(servers.local, recipe), time.time()
    assert prepare(servers.on_node, recipe) == expected
    assert [bool(each.node) for each in site.trace.mapped(17, started)] == [True] * 6


def test_workers_read_shards_with_their_own_credentials_and_get_no_secret(site, servers):
    records = numbered_texts(2400)
    url, store = site.s3.result().new_prefix()
    for name, data in shards(records[:1200]).items():
        store.put(name, data)
    sources = [url, publish(site, "org/gated", shards(records[1200:]))]
    recipe = in_order(sources, site.tokenizer, 10)
    site.trace.order(10, cpu=0.04)
    site.trace.order(110, cpu=0.04)
    prepare(servers.local, in_order(sources, site.tokenizer, 110, num_samples=2400))
    assert sum(each.helper for each in site.trace.mapped(110)) > 40, "the local copies did both"
    # Of a whole source, the worker maps a part itself.
    expected, started = prepare(servers.local, recipe), time.time()
    by_copies = [each.source for each in site.trace.mapped(10) if each.helper]
    assert min(map(by_copies.count, (0, 1))) > 4, "the local copies mapped chunks of both"
    assert not site.nodes_s3.seen() and not site.nodes_hub.asked

    assert prepare(servers.outside, recipe) == expected
    assert all(each.node for each in site.trace.mapped(10, started))
    assert all(f"/{n}.parquet".encode() in site.nodes_s3.seen() for n in range(4))
    assert all(site.nodes_hub.bytes_sent(f"/{n}.parquet") for n in range(4))
    sent = site.to_ray.seen()
    assert b'"w199"' in sent, "the tap sees the tokenizer go by"
    for secret in ("hf_of_the_server", "the-admins-token", site.env["AWS_SECRET_ACCESS_KEY"]):
        assert secret.encode() not in sent


def test_compressed_text_shards_are_read_on_the_cluster(site, servers):
    records, (url, store) = heavy(numbered_texts(2400)), site.s3.result().new_prefix()
    for number in range(5):
        store.put(f"{number}.jsonl.gz", gzip.compress(jsonl(records[number::5]), 1))
    recipe = in_order(url, site.tokenizer, 19, shuffle=True)
    expected, started = prepare(servers.local, recipe), time.time()
    assert prepare(servers.on_node, recipe) == expected
    assert {bool(each.node) for each in site.trace.mapped(19, started)} == {True}
    assert all(f"/{number}.jsonl.gz".encode() in site.nodes_s3.seen() for number in range(5))
    assert not servers.on_node.events("helper_lost")


def test_a_text_shard_is_downloaded_once_and_does_not_pass_the_server(site, servers):
    data = jsonl(records := heavy(numbered_texts(2000)))
    recipe = in_order(publish(site, "org/text", {"text.jsonl": data}), site.tokenizer, 20)
    table = calibfeed.Client(servers.outside.address).prepare(recipe)
    assert rows_of(table) == numbered_rows(2000)
    assert site.nodes_hub.bytes_sent("/text.jsonl") == len(data)
    # The server cuts its first chunk before it asks Ray, and reads a little ahead for it.
    assert site.servers_hub.bytes_sent("/text.jsonl") < len(data) / 8
    assert records[1000]["noise"].encode() not in site.to_ray.seen()


def test_workers_read_images_from_shards_and_from_a_bucket(site, servers, tmp_path):
    qwen_vl(tmp_path / "processor", site.tokenizer)
    images = [image_bytes(picture(number, 32, 32)) for number in range(6)]
    rows = [{"image": {"bytes": images[n % 6]}, "text": f"w{n}"} for n in range(60)]
    on_hub = publish(site, "org/images", {"images.parquet": parquet_bytes(heavy(rows))})
    url, store = site.s3.result().new_prefix()
    store.put("metadata.jsonl", jsonl([{"file_name": f"{n}.png", "text": "w1"} for n in range(6)]))
    for number, data in enumerate(images):
        store.put(f"{number}.png", data)
    recipe = in_order([url, on_hub], tmp_path / "processor", 21)
    assert prepare(servers.on_node, recipe) == prepare(servers.local, recipe)
    assert all(f"/{number}.png".encode() in site.nodes_s3.seen() for number in range(6))
    assert site.nodes_hub.bytes_sent("/images.parquet")


def test_a_worker_that_may_not_read_a_shard_says_so(site, servers):
    source = publish(site, "org/closed", {"train.jsonl": jsonl(heavy(numbered_texts(200)))})
    site.nodes_hub.gated["org/closed"] = "hf_of_nobody"
    with pytest.raises(calibfeed.Unauthorized, match="On a Ray worker, with its own credentials"):
        prepare(servers.on_node, in_order(source, site.tokenizer, 22))


def test_workers_download_a_tokenizer_with_their_own_token(site, servers):
    publish(site, "org/words", {file.name: file.read_bytes() for file in site.tokenizer.iterdir()})
    table = calibfeed.Client(servers.on_node.address).prepare(in_order(site.texts, "org/words", 18))
    assert rows_of(table) == numbered_rows(2000)
    assert {bool(each.node) for each in site.trace.mapped(18)} == {True}
    assert site.nodes_hub.bytes_sent("/tokenizer.json")


def test_workers_keep_to_the_servers_limits_and_get_no_source_that_it_refuses(site, servers):
    records = numbered_texts(1200)
    records[1150] = {"text": "w1 " * 4000}
    recipe = in_order(publish(site, "org/large", shards(records)), site.tokenizer, 11)
    with pytest.raises(calibfeed.LimitExceeded, match="--max-record-bytes"):
        prepare(servers.on_node, recipe)
    assert [bool(each.node) for each in site.trace.mapped(11) if each.number == 23] == [True]
    before = site.nodes_s3.seen()
    with pytest.raises(calibfeed.Unauthorized, match="--allow-url"):
        prepare(servers.on_node, in_order("s3://another-bucket/set", site.tokenizer, 11))
    assert site.nodes_s3.seen() == before


@pytest.mark.parametrize("name", ["calibfeed", "transformers"])
def test_another_version_on_the_cluster_is_a_clear_error(site, start_server, tmp_path, name):
    (declared := tmp_path / f"{name}-99.0.dist-info").mkdir()
    (declared / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 99.0\n")
    env = site.env | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{site.env['PYTHONPATH']}"}
    server = start_server(env=env, ray_address=HEAD, ray_min_seconds=0)
    said = f"A Ray worker has {name} {version(name)}, and the server has {name} 99.0"
    with pytest.raises(calibfeed.InvalidRequest, match=said):
        prepare(server, in_order(site.texts, site.tokenizer, 12))


@pytest.mark.parametrize("address", [HEAD, f"ray://127.0.0.1:{CLIENT_PORT}"])
def test_another_version_of_ray_is_a_clear_error(site, start_server, tmp_path, address):
    hook = 'import sys\nif "ray_driver" in str(sys.orig_argv): import ray; ray.__version__ = "9.9"'
    env = site.env | python_hook(tmp_path / "hook", hook)
    server = start_server(env=env, ray_address=address, ray_min_seconds=0)
    with pytest.raises(calibfeed.Unavailable, match=rf"Ray: {version('ray')} .* Ray: 9\.9 "):
        prepare(server, in_order(site.texts, site.tokenizer, 25))


def test_a_build_waits_for_a_free_cpu_and_says_why_it_gives_up(site, start_server):
    flags = {"env": site.env, "ray_address": HEAD, "ray_min_seconds": 0}
    patient, hasty = start_server(**flags), start_server(max_stall_seconds=8, **flags)
    recipe = in_order(site.texts, site.tokenizer, 26)
    with ThreadPoolExecutor() as threads:
        with all_cpus_taken(site.env):
            call = threads.submit(calibfeed.Client(patient.address).prepare, recipe)
            wait_for(lambda: patient.events("ray_connected"))
            with pytest.raises(calibfeed.LimitExceeded, match=r"CPU on Ray.*--max-stall-seconds"):
                prepare(hasty, recipe)
            assert not call.done() and not site.trace.mapped(26)
        assert rows_of(call.result()) == numbered_rows(2000)


def test_a_cluster_out_of_reach_fails_a_large_build_and_no_small_one(site, start_server):
    flags = {"ray_address": "127.0.0.1:1", "ray_timeout_seconds": 4, "ray_min_seconds": 5}
    client = calibfeed.Client(start_server(env=site.env, **flags).address, timeout=0)
    assert rows_of(client.prepare(in_order(site.texts, site.tokenizer, 13))) == numbered_rows(2000)
    site.trace.order(14, sleep=0.4)
    with pytest.raises(calibfeed.Unavailable, match=r"Ray cluster at 127\.0\.0\.1:1 cannot be"):
        client.prepare(in_order(site.texts, site.tokenizer, 14, num_samples=2000))


def test_a_build_that_turns_out_long_moves_from_its_copies_to_ray(site, servers, start_server):
    recipe = in_order(site.texts, site.tokenizer, 23, num_samples=2000)
    expected, started = prepare(servers.local, recipe), time.time()
    server = start_server(env=site.env, ray_address=HEAD, ray_min_seconds=3, cores=2)
    site.trace.order(23, cpu=0.04, slow={str(number): 0.5 for number in range(4, 40)})
    assert prepare(server, recipe) == expected
    by_others = [each for each in site.trace.mapped(23, started) if each.helper]
    assert by_others[0].node is None and by_others[-1].node is not None
    assert not server.events("helper_lost")


def test_the_server_maps_a_chunk_that_ray_has_given_up_on(site, start_server):
    server = start_server(env=site.env, ray_address=HEAD, ray_min_seconds=0)
    site.trace.order(24, kill=[39])
    table = calibfeed.Client(server.address).prepare(in_order(site.texts, site.tokenizer, 24))
    assert rows_of(table) == numbered_rows(2000)
    assert [each.number for each in site.trace.mapped(24) if not each.node] == [39]


def test_a_node_that_is_killed_in_mid_build_costs_no_rows(site, servers):
    client = calibfeed.Client(servers.on_node.address)
    records = heavy(numbered_texts(2000))
    files = {f"{at:04}.jsonl": jsonl(records[at : at + 500]) for at in range(0, 2000, 500)}
    recipe = in_order(publish(site, "org/outlived", files), site.tokenizer, 15)
    site.trace.order(15, sleep=0.5)
    with ThreadPoolExecutor() as threads:
        call = threads.submit(client.prepare, recipe)
        wait_for(lambda: call.done() or "other" in {each.node for each in site.trace.mapped(15)})
        # Wherever Ray has placed the readers, they are lost too.
        assert site.head.kill_titled("PortionReader") + site.other.kill_titled("PortionReader")
        site.other.kill()
        killed = time.time()
        site.trace.order(15)
        assert rows_of(call.result()) == numbered_rows(2000)
    assert {each.node for each in site.trace.mapped(15, killed)} == {"head"}
    assert not servers.on_node.events("helper_lost"), "Ray did the retrying"


def test_a_lost_cluster_is_a_clear_error_and_a_new_one_goes_on(site, servers, start_server):
    recipe = in_order(site.texts, site.tokenizer, 16)
    expected, started = prepare(servers.local, recipe), time.time()
    flags = {"ray_min_seconds": 0, "checkpoint_seconds": 0}
    server = start_server(env=site.env, ray_address=f"ray://127.0.0.1:{CLIENT_PORT}", **flags)
    site.trace.order(16, hang=12)
    with ThreadPoolExecutor() as threads:
        call = threads.submit(prepare, server, recipe)
        wait_for(
            lambda: call.done() or 11 in {one.number for one in site.trace.mapped(16, started)}
        )
        site.head.kill()
        with pytest.raises(calibfeed.Unavailable, match=r"Ray cluster.*checkpoint"):
            call.result()

    site.trace.order(16)
    site.start_head()
    restarted = time.time()
    assert prepare(server, recipe) == expected
    again = site.trace.mapped(16, restarted)
    assert all(each.node for each in again)
    assert min(each.number for each in again) >= 12 - 5  # Those ahead of the fold are lost.
