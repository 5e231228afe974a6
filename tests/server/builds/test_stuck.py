"""A template that loops, a process that is frozen, and a folder that the server may not use."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import calibfeed
from harness.jobs import (
    AS_A_USER,
    LOOPING_TEMPLATE,
    all_of,
    chat_recipe,
    frozen_worker,
    prepare_request,
    raw_stub,
    raw_upload,
    rows_of,
    token_file,
    until_stage,
)
from harness.models import SMOL, reference

pytestmark = pytest.mark.slow


def test_a_template_that_loops_is_named_and_its_worker_goes_on(start_server):
    server = start_server(max_render_seconds=1)
    client = calibfeed.Client(server.address)
    client.prepare(chat_recipe(None))
    workers = server.workers()
    only_for_the_record = (
        "{% if messages[0].content == 'ping' %}" + LOOPING_TEMPLATE + "{% endif %}x"
    )
    for template in (LOOPING_TEMPLATE + "x", only_for_the_record):
        with pytest.raises(calibfeed.LimitExceeded, match=r"chat_template=.*--max-render-seconds"):
            client.prepare(chat_recipe(template))
    dataset = client.prepare(chat_recipe("{{ messages[0].content }}"))
    assert rows_of(dataset) == [reference(SMOL).encode("ping")]
    assert server.workers() == workers


def test_a_frozen_worker_is_replaced(start_server, tmp_path):
    rows = token_file(tmp_path / "rows.jsonl")
    server = start_server(frozen_seconds=1)
    frozen = frozen_worker(server)
    assert (
        rows_of(calibfeed.Client(server.address).prepare(all_of(tmp_path / "rows.jsonl"))) == rows
    )
    assert [event["pid"] for event in server.events("worker_frozen")] == [frozen.pid]


def test_a_build_is_taken_from_a_frozen_server_and_not_from_a_slow_one(start_server, tmp_path):
    rows = token_file(path := tmp_path / "rows.jsonl")
    holder = start_server()
    waiter = start_server(cache_dir=holder.cache_dir, frozen_seconds=5)
    worker, request = frozen_worker(holder), prepare_request(path.read_bytes())
    with raw_stub(holder) as stub, raw_stub(waiter) as other, ThreadPoolExecutor() as pool:
        raw_upload(stub, path.read_bytes())
        until_stage(first := stub.Prepare(request), "building")
        until_stage(second := other.Prepare(request, timeout=120), "building elsewhere")
        answers = pool.submit(list, second)
        time.sleep(7)
        assert not waiter.events("lease_taken_over")
        holder.process.send_signal(signal.SIGSTOP)
        try:
            id = answers.result()[-1].prepared.dataset.id
        finally:
            holder.process.send_signal(signal.SIGCONT)
            worker.resume()
        assert list(first)[-1].prepared.dataset.id == id
    for server in (holder, waiter):
        assert rows_of(calibfeed.Client(server.address).dataset(id)) == rows


def test_a_file_or_folder_that_the_server_may_not_use_is_named(start_server, tmp_path):
    (root := tmp_path / "root").mkdir()
    rows = token_file(path := root / "rows.jsonl")
    server = start_server(data_root=root, prefix=AS_A_USER)
    client = calibfeed.Client(server.address)
    cases = [
        (path, "data://rows.jsonl"),
        (root, "data://rows.jsonl"),
        *((server.cache_dir / name, path) for name in ("uploads", "tmp", "locks", "tables")),
    ]
    for closed, source in cases:
        mode = closed.stat().st_mode
        closed.chmod(0o500 if server.cache_dir in closed.parents else 0)
        kind, message = calibfeed.Unavailable, r"Permission denied.*--cache-dir"
        if source != path:
            kind, message = calibfeed.InvalidRequest, r"rows\.jsonl'? cannot be read: Permission"
        with pytest.raises(kind, match=message):
            client.prepare(all_of(source))
        closed.chmod(mode)
    assert rows_of(client.prepare(all_of("data://rows.jsonl"))) == rows
