import pytest


@pytest.fixture
def store(s3):
    """The address of an empty store, and a client for looking into it."""
    return s3.new_prefix()


@pytest.fixture
def start_replica(start_server, s3, store, valkey_server):
    """Starts servers with folders of their own, which share one store and one ledger."""

    def start(**options):
        shared = {"store": store[0], "ledger": valkey_server.url, "env": s3.env}
        return start_server(**(shared | options))

    return start
