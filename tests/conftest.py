import itertools
import os
from pathlib import Path

import pytest

from harness.old_packages import part_clicks_streams
from harness.server import Server


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """No test sees the user's cache, server, rank or cloud account."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            ours = name.startswith("CALIBFEED_") and not name.startswith("CALIBFEED_TEST_")
            accounts = name.startswith(("AWS_", "MODELSCOPE_"))
            if ours or accounts or name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "SLURM_PROCID"):
                patch.delenv(name)
        patch.setenv("CALIBFEED_CACHE_DIR", str(tmp_path_factory.mktemp("embedded-cache")))
        # Many tests stop a worker to keep its build waiting. Those of the takeover pass the flag.
        patch.setenv("CALIBFEED_FROZEN_SECONDS", "3600")
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
            patch.setenv(name, os.devnull)
        part_clicks_streams(patch)
        yield


@pytest.fixture(scope="session")
def data_dir():
    folder = os.environ.get("CALIBFEED_TEST_DATA")
    if not folder:
        pytest.skip("CALIBFEED_TEST_DATA does not name a folder of sample data")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def server(tmp_path_factory, private_environment):
    """One server for all tests that neither stop it nor need flags. Its workers stay warm."""
    server = Server(tmp_path_factory.mktemp("server")).start()
    yield server
    server.stop()


@pytest.fixture
def start_server(tmp_path):
    """Starts servers that end with the test. Takes `Server`'s options."""
    servers = []
    numbers = itertools.count()

    def start(**options):
        servers.append(Server(tmp_path / f"server-{next(numbers)}", **options))
        return servers[-1].start()

    yield start
    for server in servers:
        if server.process:
            server.kill()


@pytest.fixture
def valkey_server(tmp_path_factory):
    from harness.cluster import ValkeyServer

    server = ValkeyServer(tmp_path_factory.mktemp("valkey")).start()
    yield server
    server.kill()


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    from harness.cluster import S3Server

    server = S3Server(tmp_path_factory.mktemp("s3")).start()
    yield server
    server.kill()
