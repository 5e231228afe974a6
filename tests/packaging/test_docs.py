import os
import re
import sys
from pathlib import Path

import pytest

import calibfeed
from harness.commands import run
from harness.manual import write_chats, write_corpus, write_questions
from harness.models import SMOL
from harness.pages import PAGES, README, blocks
from harness.programs import ROOT
from harness.server import Server

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
PAGES_THAT_RUN = [page for page in PAGES if any(block.runs for block in blocks(page))]


@pytest.fixture(scope="module")
def own_server(tmp_path_factory):
    """Examples may remove tables, so they do not get the server that other tests share."""
    server = Server(tmp_path_factory.mktemp("docs-server")).start()
    yield server
    server.stop()


@pytest.fixture
def readers_folder(tmp_path, monkeypatch, own_server):
    write_corpus(tmp_path / "corpus.jsonl")
    write_chats(tmp_path / "chats.jsonl")
    write_questions(tmp_path / "gsm8k.parquet")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CALIBFEED_SERVER", own_server.address)
    monkeypatch.setenv("PATH", str(ROOT / ".envs" / "tools" / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    return tmp_path


def names_of_the_manual(monkeypatch):
    """What a page of docs/ may use without defining it."""
    from transformers import AutoModelForCausalLM

    client = calibfeed.Client()
    recipe = calibfeed.Recipe(
        "corpus.jsonl", tokenizer=SMOL, num_samples=64, seq_len=128, fit="full"
    )
    dataset = client.prepare(recipe)
    monkeypatch.setenv("ID", dataset.id)
    monkeypatch.setenv("TOKENIZER", SMOL)
    # Without its head, whose logits would take most of the test's time.
    model = AutoModelForCausalLM.from_pretrained(SMOL, num_hidden_layers=1, dtype="float32").model
    names = {"client": client, "tokenizer": SMOL, "dataset": dataset, "model": model}
    return {"calibfeed": calibfeed, **names}


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES_THAT_RUN, ids=lambda page: page.stem)
def test_the_examples_of_a_page_run(page, readers_folder, monkeypatch):
    names = {} if page == README else names_of_the_manual(monkeypatch)
    for block in blocks(page):
        if block.file:
            (readers_folder / block.file).write_text(block.code)
        elif block.runs and block.language == "python":
            exec(compile(block.code, block.place, "exec"), names)
        elif block.runs:
            run("bash", "-euo", "pipefail", "-c", block.code, block.place)


@every_page
def test_every_block_is_found_and_is_valid_in_its_language(page):
    found = list(blocks(page))
    assert 2 * len(found) == len(re.findall(r"^ *```", page.read_text(), re.MULTILINE))
    for block in found:
        assert block.language not in ("py", "sh", "shell"), f"{block.place} would never be run"
        if block.language == "python":
            compile(block.code, block.place, "exec")
        elif block.language == "bash":
            run("bash", "-n", "-c", block.code, block.place)


@every_page
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?://)([^)#\s]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    assert [
        page.name for page in PAGES[1:] if f"(docs/{page.name})" not in README.read_text()
    ] == []
