import pytest

import calibfeed


@pytest.fixture
def client(server):
    return calibfeed.Client(server.address)


@pytest.fixture(params=["server", "embedded"])
def any_client(request, server):
    return calibfeed.Client(server.address if request.param == "server" else None)
