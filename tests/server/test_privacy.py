"""Users' data: who can read it on the server, what the log holds of it, and how it is removed."""

import json
import logging
import os
import stat
import subprocess
import sys

import pytest
from click.testing import CliRunner

import calibfeed
from calibfeed.cli.cache import rm
from calibfeed.contract.digests import file_digest
from calibfeed_server.runtime import failures
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.store.local.cache import Cache
from harness.jobs import all_of, prepare_request, raw_stub, raw_upload, rows_of, token_file
from harness.models import SMOL

SECRET = "patient-4711"


@pytest.mark.parametrize(
    ("before", "after"), [(None, 0o700), (0o755, 0o700), (0o2770, 0o2770), (0o777, 0o777)]
)
def test_a_cache_is_private_unless_others_may_write_to_it(start_server, tmp_path, before, after):
    folder = tmp_path / "cache"
    if before:
        folder.mkdir()
        folder.chmod(before)
    start_server(cache_dir=folder, prefix=("sh", "-c", 'umask 002 && exec "$@"', "sh"))
    assert stat.S_IMODE(folder.stat().st_mode) == after
    assert (folder / "tables").stat().st_mode & stat.S_IWGRP


def test_a_bad_records_text_reaches_its_caller_and_not_the_log(server, tmp_path):
    record = {"messages": [{"role": "user", "content": SECRET}]}
    (path := tmp_path / "chats.jsonl").write_text(json.dumps(record))
    quoting = "{{ raise_exception(messages[0].content) }}"
    recipe = calibfeed.Recipe(path, tokenizer=SMOL, num_samples=1, chat_template=quoting)
    with pytest.raises(calibfeed.InvalidRequest, match=SECRET):
        calibfeed.Client(server.address).prepare(recipe)
    assert server.events("build_failed")[-1]["error"] == "InvalidRequest"
    assert SECRET not in server.log()


def test_an_internal_error_is_logged_by_its_place_and_not_its_text(caplog):
    with pytest.raises(KeyError) as raised:
        {}[SECRET]
    with caplog.at_level(logging.INFO, logger="calibfeed_server"):
        assert SECRET not in str(failures.typed(raised.value))
    assert "Internal KeyError" in caplog.text and __file__ in caplog.text
    assert SECRET not in caplog.text


@pytest.mark.parametrize("level", ["info", "debug"])
def test_a_librarys_traceback_has_its_text_only_for_debugging(level):
    program = (
        "import logging, sys; from calibfeed_server.runtime import logs, settings\n"
        "logs.configure(settings.Settings(log_level=sys.argv[1]))\n"
        "try: {}[sys.argv[2]]\n"
        "except KeyError: logging.getLogger('grpc').exception('Unexpected')"
    )
    command = [sys.executable, "-c", program, level, SECRET]
    log = subprocess.run(command, capture_output=True, text=True).stderr
    assert "KeyError" in log and (SECRET in log) == (level == "debug")


@pytest.mark.parametrize("uploads", [False, True])
def test_rm_takes_the_uploads_along_only_if_asked(server, tmp_path, uploads):
    token_file(path := tmp_path / "rows.jsonl", seed=f"rm {uploads}")
    client = calibfeed.Client(server.address)
    id = client.prepare(all_of(path)).id
    result = CliRunner().invoke(rm, [id, "--server", server.address, *["--uploads"] * uploads])
    assert result.exit_code == 0, result.output
    assert id not in [dataset.id for dataset in client.datasets()]
    with raw_stub(server) as stub:
        *_, answer = stub.Prepare(prepare_request(path.read_bytes()))
    assert list(answer.missing.digests) == [file_digest(path)] * uploads


def test_a_table_stays_while_a_build_holds_its_upload(server, tmp_path):
    rows = token_file(path := tmp_path / "rows.jsonl", seed="held")
    client = calibfeed.Client(server.address)
    dataset = client.prepare(all_of(path))
    cache = Cache(Settings(cache_dir=server.cache_dir))
    with cache.scratch.folder() as folder:
        cache.uploads.hold([file_digest(path)], folder)
        with pytest.raises(calibfeed.Unavailable, match="A build is reading"):
            client.remove(dataset, uploads=True)
    assert rows_of(client.dataset(dataset.id)) == rows
    assert client.remove(dataset, uploads=True) == dataset.id


def test_an_upload_expires_by_its_arrival(start_server):
    server = start_server(upload_seconds=1000)
    with raw_stub(server) as stub:
        old, young = (server.cache_dir / "uploads" / raw_upload(stub, b) for b in (b"a", b"b"))
    os.utime(old, (old.stat().st_atime, old.stat().st_mtime - 1001))
    assert calibfeed.Client(server.address).gc().uploads == 1
    assert young.exists() and not old.exists()
