import copy
import uuid

import pytest

import calibfeed
from harness.chat_servers import MODEL, ScriptedServer
from harness.plain_chats import TEMPLATE
from harness.templates import byte_reference


@pytest.fixture(scope="session")
def chat_tokenizer(tmp_path_factory):
    """One token a byte, with the template of `plain_chats`, which prints all that a chat holds."""
    folder = tmp_path_factory.mktemp("chat-tokenizer")
    tokenizer = copy.deepcopy(byte_reference())
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def prompts(chat_tokenizer):
    """Makes the recipe of some records, or of a source, that takes all of them in order."""

    def make(source, **options):
        defaults = {"tokenizer": chat_tokenizer, "num_samples": None, "shuffle": False}
        if isinstance(source, list) and not isinstance(source[0], calibfeed.Source):
            source = calibfeed.Source(rows=source)
        return calibfeed.Recipe(source, **defaults | options)

    return make


@pytest.fixture
def model_server(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with ScriptedServer() as scripted:
        yield scripted


@pytest.fixture
def name():
    return f"answers/{uuid.uuid4().hex}"


@pytest.fixture
def generate(server, model_server, name):
    """Calls `calibfeed.generate` with the test's name. One request at a time keeps the order."""

    def call(prompts, **options):
        defaults = {"url": model_server.url, "model": MODEL, "name": name, "concurrency": 1}
        return calibfeed.generate(prompts, **defaults | {"server": server.address} | options)

    return call
