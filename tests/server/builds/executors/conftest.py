import pytest

import calibfeed
from harness.server import Server
from harness.traced_builds import Trace, numbered_texts, write_lines, write_tokenizer


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    """2,000 records, which make 40 chunks."""
    return write_lines(tmp_path_factory.mktemp("texts") / "texts.jsonl", numbered_texts(2000))


@pytest.fixture(scope="session")
def trace(tmp_path_factory):
    return Trace(tmp_path_factory.mktemp("trace"))


@pytest.fixture(scope="session")
def traced_server(tmp_path_factory, trace, private_environment):
    """It has one worker and shares out three cores, however many this machine has."""
    flags = {"workers": 1, "cores": 3, "max_build_memory": "600MiB"}
    server = Server(tmp_path_factory.mktemp("traced"), env=trace.env, **flags).start()
    yield server
    server.stop()


@pytest.fixture
def client(traced_server):
    with calibfeed.Client(traced_server.address) as client:
        yield client
