"""`calibfeed generate`, the manual's page, and the key of the model's server."""

import contextlib
import json
import logging
import os
import pty
import signal
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

import calibfeed
from calibfeed import cli
from harness.chat_servers import MODEL, STALL, completion, failure
from harness.commands import run
from harness.manual import write_jsonl
from harness.pages import blocks
from harness.plain_chats import plain
from harness.programs import ROOT
from harness.server import wait_for
from harness.tables import turns
from harness.words import served_rows

KEY = "sk-0f3a9c77b1e2"
CALIBFEED = [sys.executable, "-m", "calibfeed"]


@pytest.fixture
def arguments(server, model_server, name, prompts, tmp_path, monkeypatch):
    """Those of the command, for a recipe file with the prompts "a" to "d"."""
    monkeypatch.setenv("CALIBFEED_SERVER", server.address)
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": letter} for letter in "abcd"])
    prompts(source).save(file := tmp_path / "prompts.yaml")
    return ["generate", str(file), "--url", model_server.url, "--model", MODEL, "--name", name]


def invoke(arguments, status=0):
    result = CliRunner().invoke(cli.main, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_a_data_file_as_the_prompts_is_told_the_command_to_run_first(arguments, tmp_path):
    arguments[1] = str(tmp_path / "a.jsonl")
    assert "First run `calibfeed prepare" in " ".join(invoke(arguments, status=2).stderr.split())


def test_the_command_takes_the_options_and_prints_the_id(arguments, model_server, client, name):
    arguments += ["--temperature", "0", "--top-p", "0.5", "--max-tokens", "9", "--seed", "1"]
    arguments += ["--stop", "x", "--stop", "y", "--extra-body", '{"top_k": 2}', "--seq-len", "20"]
    arguments += ["--concurrency", "1", "--max-retries", "0", "--request-timeout", "60"]
    model_server.replies = {"b": failure(400)}
    assert "3 of 4 prompts answered, 1 failed" in invoke(arguments, status=4).stderr
    assert model_server.bodies[0] == {
        "model": MODEL,
        "messages": turns("a"),
        "temperature": 0,
        "top_p": 0.5,
        "max_tokens": 9,
        "seed": 1,
        "stop": ["x", "y"],
        "top_k": 2,
    }
    assert invoke([*arguments, "--allow-fewer"]).stdout == f"{client.dataset(name).id}\n"
    assert served_rows(client.dataset(name)) == [plain(turns(c, c.upper()))[:20] for c in "acd"]
    assert json.loads(invoke([*arguments, "--json"]).stdout)["report"]["answers"]["failed"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(("how", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_after_ctrl_c_or_a_kill_only_the_missing_are_asked(
    arguments, model_server, client, name, how, status
):
    model_server.replies = dict.fromkeys("bd", STALL)
    # A test run in the background inherits an ignored SIGINT.
    script = "from signal import *; signal(SIGINT, default_int_handler)\n"
    script += "from calibfeed.cli import main; main()"
    with subprocess.Popen(
        [sys.executable, "-c", script, *arguments, "--concurrency", "2"]
    ) as process:
        try:
            wait_for(lambda: len(model_server.stalled) == 2 or process.poll() is not None)
            process.send_signal(how)
            assert process.wait(60) == status  # It does not wait for the stalled requests.
        finally:
            process.kill()
    model_server.asked()
    model_server.replies = {}
    assert "4 of 4 prompts answered" in invoke(arguments).stderr
    assert sorted(model_server.asked()) == ["b", "d"]
    assert sorted(served_rows(client.dataset(name))) == [plain(turns(c, c.upper())) for c in "abcd"]


def test_a_terminal_shows_the_progress(arguments, model_server, generate, monkeypatch):
    model_server.replies = {"a": failure(400), "b": completion("B", "length")}
    screen, terminal = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    with open(screen, "rb", buffering=0) as shown, open(terminal, "w") as stream:
        drawn = bytearray()
        threading.Thread(target=_copy, args=(shown, drawn), daemon=True).start()
        monkeypatch.setattr(sys, "stderr", stream)
        generate(calibfeed.Recipe.load(arguments[1]), allow_fewer=True)
        wait_for(lambda: b"3 of 4 answers, 1 failed, 1 cut" in drawn, 30)


def _copy(screen, drawn):
    with contextlib.suppress(OSError, ValueError):
        while data := screen.read(4096):
            drawn += data


def test_the_key_is_the_argument_or_else_the_variable(
    generate, prompts, model_server, name, monkeypatch
):
    generate(prompts(["a"]), name=f"{name}/none")
    assert model_server.authorizations == {"Bearer EMPTY"}
    monkeypatch.setenv("OPENAI_API_KEY", "from-the-variable\n")
    for given, key in [(None, "from-the-variable"), (KEY, KEY)]:
        model_server.key = key
        assert generate(prompts(["a"]), name=f"{name}/{key}", api_key=given).num_rows == 1


def test_the_key_reaches_no_server_of_ours_and_no_log_or_file(
    generate, prompts, model_server, monkeypatch, tmp_path, caplog, capfd
):
    caplog.set_level(logging.DEBUG, "calibfeed")
    monkeypatch.setenv("CALIBFEED_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    earlier = set(psutil.Process().children(recursive=True))
    model_server.key = "another"
    with pytest.raises(calibfeed.Unauthorized, match=r"wrong key: Bearer \[the key\]") as refusal:
        generate(prompts(list("ab")), server=None)
    model_server.key, model_server.replies = KEY, {"b": failure(400, f"Not for {KEY}.")}
    table = generate(prompts(list("ab")), server=None, allow_fewer=True)

    assert served_rows(table) == [plain(turns("a", "A"))]
    embedded = set(psutil.Process().children(recursive=True)) - earlier
    assert embedded and not any(KEY in str([p.environ(), p.cmdline()]) for p in embedded)
    assert "Not for [the key]" in caplog.text
    assert KEY not in str(
        [caplog.text, capfd.readouterr(), traceback.format_exception(refusal.value)]
    )
    stored = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert stored and not any(KEY.encode() in data for data in stored)


@pytest.mark.slow
def test_the_examples_of_the_manual_run(
    server, model_server, chat_tokenizer, client, tmp_path, monkeypatch
):
    write_jsonl(tmp_path / "chats.jsonl", [{"messages": turns(f"{n}?", "A")} for n in range(9)])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CALIBFEED_SERVER", server.address)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("TOKENIZER", str(chat_tokenizer))
    names = {"calibfeed": calibfeed, "client": client, "tokenizer": chat_tokenizer}
    for block in blocks(ROOT / "docs" / "generating.md"):
        code = block.code.replace("http://127.0.0.1:8000/v1", model_server.url)
        code = code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", MODEL)
        if block.language == "python":
            exec(compile(code, block.place, "exec"), names)
        elif block.language == "bash" and "calibfeed generate" in code:
            run("bash", "-euo", "pipefail", "-c", code)
    assert client.dataset("own-answers").num_rows == client.dataset("greedy").num_rows == 8
