import socket

import pytest

import calibfeed
from harness.words import word_tokenizer


@pytest.fixture(scope="session")
def words(tmp_path_factory):
    return word_tokenizer(tmp_path_factory.mktemp("words"))


@pytest.fixture
def client(server):
    with calibfeed.Client(server.address) as client:
        yield client


@pytest.fixture
def recipe(words):
    """Makes recipes that take every record, in order."""

    def make(source, **options):
        defaults = {"tokenizer": words, "num_samples": None, "shuffle": False, "seq_len": 8}
        return calibfeed.Recipe(source, **defaults | options)

    return make


@pytest.fixture
def dns(monkeypatch):
    """The IP addresses of replicas.test. No other name is looked up."""
    known, real = [], socket.getaddrinfo

    def look_up(host, *arguments, **options):
        hosts = known if host == "replicas.test" else [host]
        options["flags"] = socket.AI_NUMERICHOST
        return [entry for one in hosts for entry in real(one, *arguments, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return known
