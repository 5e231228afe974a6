import json
import re
import shlex
import signal
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

import calibfeed
from calibfeed import cli
from calibfeed.transport import embedded
from harness.models import GPT2
from harness.ports import claim_port, vacant_address
from harness.words import served_rows, word_rows, word_tokenizer, write_words

ROWS = word_rows(1200, 6)
PREPARE = "prepare a.jsonl --tokenizer words --no-shuffle"


@pytest.fixture
def run(server, tmp_path, monkeypatch):
    """Runs a command line in a folder with a.jsonl and a tokenizer, and checks its exit status."""
    monkeypatch.setenv("CALIBFEED_SERVER", server.address)
    monkeypatch.chdir(tmp_path)
    write_words(tmp_path / "a.jsonl", ROWS)
    word_tokenizer(tmp_path / "words")

    def run(line, status=0):
        result = CliRunner().invoke(cli.main, shlex.split(line), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


def rows_of(result):
    return served_rows(calibfeed.Client().dataset(result.stdout.strip()))


@pytest.mark.parametrize("name", [name for name in cli.COMMANDS if name != "serve"])
def test_every_command_has_json_and_examples_that_parse(run, name):
    text = run(f"{name} --help").stdout
    assert "--json" in text
    examples = re.findall(rf"^ +calibfeed {name}\b([^>#\n]*)", text, re.MULTILINE)
    assert examples
    command = cli.main.get_command(click.Context(cli.main), name)
    for example in examples:
        command.make_context(name, shlex.split(example))


def test_prepare_prints_the_id_alone_and_json_on_request(run):
    plain = run(f"{PREPARE} --num-samples 4 --seq-len 2")
    assert rows_of(plain) == [row[:2] for row in ROWS[:4]]
    again = json.loads(run(f"{PREPARE} --num-samples 4 --seq-len 2 --json").stdout)
    assert (again["id"] + "\n", again["cache_hit"]) == (plain.stdout, True)
    assert (again["num_rows"], again["report"]["tokens_cut"]) == (4, 4)


def test_source_options_are_flags(run, tmp_path):
    (tmp_path / "t.dat").write_text("w5\tw6\nw7\tw8\n")
    flags = r"--format csv --delimiter '\t' --column-names q,a --text '{a} {q}' --num-samples all"
    assert rows_of(run(f"prepare t.dat --tokenizer words --no-shuffle {flags}")) == [[6, 5], [8, 7]]


def test_a_json_file_may_be_a_recipe_or_data(run, tmp_path):
    recipe = {"source": "data.json", "tokenizer": "words", "num_samples": 2, "shuffle": False}
    (tmp_path / "recipe.json").write_text(json.dumps(recipe))
    (tmp_path / "data.json").write_text(json.dumps(["w3 w4", "w5 w6"]))
    assert rows_of(run("prepare recipe.json")) == [[3, 4], [5, 6]]
    assert rows_of(run("prepare recipe.json --seq-len 1")) == [[3], [5]]
    direct = run("prepare data.json --tokenizer words --num-samples 2 --no-shuffle")
    assert direct.stdout == run("prepare recipe.json").stdout


def test_auto_round_strings_are_taken(run):
    recipe = calibfeed.Recipe.from_auto_round("a.jsonl:num=3", tokenizer="words", seqlen=2)
    expected = calibfeed.Client().prepare(recipe).id + "\n"
    spelled = run("prepare a.jsonl:num=3 --tokenizer words --seq-len 2")
    assert (spelled.stdout, "auto-round" in spelled.stderr) == (expected, True)
    asked = run("prepare a.jsonl --compat auto-round --tokenizer words --seq-len 2 --num-samples 3")
    assert asked.stdout == expected


@pytest.mark.parametrize(("flag", "name"), [("", "kept.yaml"), ("--json", "kept.json")])
def test_a_shown_recipe_gives_the_same_id_or_says_what_changed(run, tmp_path, flag, name):
    write_words(tmp_path / "a.jsonl", ROWS, note=name)
    id = run(f"{PREPARE} --num-samples 5").stdout
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / name).write_text(run(f"show {id[:8]} --recipe {flag}").stdout)
    assert run(f"prepare model/{name}").stdout == id
    write_words(tmp_path / "a.jsonl", ROWS[1:])
    assert "a.jsonl has changed" in run(f"prepare model/{name}", status=2).stderr


def test_a_shown_recipe_names_a_hub_tokenizers_commit(run, tmp_path):
    id = run(f"prepare a.jsonl --tokenizer {GPT2} --num-samples 2").stdout
    (tmp_path / "kept.yaml").write_text(text := run(f"show {id} --recipe").stdout)
    assert re.search(rf"^tokenizer: {GPT2}@[0-9a-f]{{40}}$", text, re.MULTILINE)
    assert run("prepare kept.yaml").stdout == id


def test_tables_are_listed_pinned_and_removed_by_prefix(run):
    id = run(f"{PREPARE} --num-samples 3").stdout.strip()
    assert json.loads(run(f"pin {id[:8]} --json").stdout)["pinned"]
    assert re.search(rf"^{id} +3 +2,048 .* yes +words +a.jsonl$", run("ls").stdout, re.MULTILINE)
    assert run(f"pin {id[:8]} --undo").stdout == f"Unpinned {id}.\n"
    assert json.loads(run(f"show {id[:8]} --json").stdout)["report"]["tokens"] == 9
    assert json.loads(run(f"rm {id[:8]} {id} --json", status=3).stdout) == {"removed": [id]}
    assert id not in [table["id"] for table in json.loads(run("ls --json").stdout)]


@pytest.mark.slow
def test_gc_keeps_what_is_pinned(run, start_server, monkeypatch):
    monkeypatch.setenv("CALIBFEED_SERVER", start_server().address)
    kept, dropped = (run(f"{PREPARE} --num-samples {n}").stdout.strip() for n in (2, 3))
    run(f"pin {kept}")
    assert json.loads(run("gc --max-size 0 --json").stdout)["dataset_ids"] == [dropped]
    assert "pinned" in run("gc --max-size 1B").stderr


def test_presets_are_listed(run):
    listed = run("presets").stdout
    assert re.search(r"^gsm8k .* openai/gsm8k \(main\) +train ", listed, re.MULTILINE)
    assert "allenai/c4" in [one["location"] for one in json.loads(run("presets --json").stdout)]


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("prepair", 2, "Did you mean 'prepare'"),
        ("prepare a.jsonl", 2, "--tokenizer"),
        (f"{PREPARE} --fit pak", 2, "Did you mean 'pack'"),
        (f"{PREPARE} --num-samples few", 2, "neither a number"),
        (f"{PREPARE} --template-kwargs x", 2, "not JSON"),
        (f"{PREPARE} --chat-template @gone", 2, "cannot be read"),
        ("prepare a.jsonl:numb=3 --tokenizer words", 2, "Did you mean 'num'"),
        ("prepare b.jsonl --tokenizer words", 3, "b.jsonl"),
        ("prepare gone.yaml", 3, "no recipe file"),
        ("show 0123456789ab", 3, "0123456789ab"),
        (f"{PREPARE} --num-samples 7", 4, "allow_fewer"),
        (f"{PREPARE} --seq-len 999999999", 5, "--max-seq-len"),
        (f"{PREPARE} --trust-remote-code", 6, "--allow-remote-code"),
        ("gc --max-size lots", 2, "20GiB"),
        ("ls --tls-ca gone.pem", 3, "gone.pem"),
    ],
)
def test_a_mistake_has_its_status_and_no_traceback(run, line, status, message):
    result = run(line, status)
    assert message in result.stderr
    assert result.stdout == ""


def test_a_server_that_is_not_there_has_its_status(run):
    with vacant_address() as address:
        assert address in run(f"ls --server {address} --timeout 0", status=7).stderr


def test_ctrl_c_has_its_status_and_no_traceback():
    with vacant_address() as address:
        # A test run in the background inherits an ignored SIGINT.
        script = "from signal import *; signal(SIGINT, default_int_handler)\n"
        script += "from calibfeed.cli import main; main()"
        command = [sys.executable, "-c", script, "ls", "--server", address, "--timeout", "120"]
        with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
            assert process.stderr.readline().startswith(b"Waiting")
            process.send_signal(signal.SIGINT)
            assert (process.stderr.read(), process.wait()) == (b"Interrupted.\n", 130)


def test_data_cannot_steer_the_terminal(run, tmp_path):
    odd = "[bold]\x1b]0;x\x07\x9b2J"
    write_words(tmp_path / f"{odd}.jsonl", word_rows(1300, 2), **{odd: 1})
    line = f"prepare '{odd}.jsonl' --tokenizer words --num-samples"
    built = run(f"{line} 2")
    results = [built, run("ls"), run(f"show {built.stdout}"), run(f"{line} 3", status=4)]
    for result in results:
        assert r"[bold]\x1b]0;x\x07\x9b2J" in result.output
        assert not set(result.output) & set("\x1b\x07\x9b")


def test_serve_becomes_the_server(tmp_path):
    command = [sys.executable, "-m", "calibfeed", "serve"]
    assert "--cache-size" in subprocess.check_output([*command, "--help"], text=True)
    command += ["--listen", "127.0.0.1:0", "--cache-dir", tmp_path, "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        try:
            address = process.stdout.readline().removeprefix("listening on ").strip()
            claim_port(int(address.rpartition(":")[2]))
            assert calibfeed.Client(address).datasets() == []
        finally:
            process.send_signal(signal.SIGTERM)
        assert "event" in json.loads(process.stderr.readline())
        assert process.wait() == 0


def test_serve_without_the_extra_prints_its_install_command(run, monkeypatch):
    monkeypatch.setattr(embedded, "_SERVER_PACKAGES", ("not_installed_anywhere",))
    assert "pip install 'calibfeed[server]'" in run("serve", status=7).stderr


def test_a_pattern_may_spell_a_line_break(run):
    printed = run(rf"{PREPARE} --num-samples 1 --text '{{text}}\n{{text}}'")
    assert rows_of(printed) == [ROWS[0] * 2]
