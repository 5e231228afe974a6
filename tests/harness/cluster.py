"""Real Valkey and S3 servers on loopback."""

import contextlib
import os
import socket
import subprocess
import threading
import time
import uuid

import valkey
from obstore.exceptions import BaseError
from obstore.store import S3Store

from harness.ports import free_ports
from harness.programs import program
from harness.server import wait_for

BUCKET = "calibfeed"


class _Service:
    def _run(self, command, ready, env=None):
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                list(map(str, command)), cwd=self.folder, stdout=log, stderr=log, env=env
            )

        def up():
            assert self.process.poll() is None, (self.folder / "log").read_text()[-3000:]
            return ready()

        try:
            wait_for(up, 300)
        except BaseException:
            self.kill()
            raise
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()


class ValkeyServer(_Service):
    """Its data outlive `kill` and `start`. `options` are further ones of valkey-server."""

    def __init__(self, folder, *options):
        self.folder = folder
        self._options = options
        (self.port,) = free_ports(1)
        self.url = f"redis://127.0.0.1:{self.port}"

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", self.port, "--save", "", "--appendonly", "yes"]
        return self._run([program("valkey-server"), *options, *self._options], self._answers)

    def wipe(self):
        with valkey.Valkey.from_url(self.url) as client:
            client.flushall()

    def _answers(self):
        with contextlib.suppress(valkey.ValkeyError), valkey.Valkey.from_url(self.url) as client:
            return client.ping()


class S3Server(_Service):
    """SeaweedFS. It takes long to be ready, so there is one a test run."""

    def __init__(self, folder):
        self.folder = folder
        names = ["master.port", "volume.port", "filer.port", "s3.port"]
        names += [f"{name}.grpc" for name in names]
        self._ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.port = self._ports["s3.port"]
        self.env = self.env_through(self.port)

    @staticmethod
    def env_through(port):
        """Static keys and an explicit endpoint, so that nothing asks a cloud's metadata service."""
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "test-key",
            "AWS_SECRET_ACCESS_KEY": "test-secret-5c1d",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
        }

    def start(self):
        command = [program("weed"), "server", f"-dir={self.folder}", "-s3", "-s3.port.iceberg=0"]
        command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.peers=none"]
        command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-volume.max=100"]
        command += [f"-{name}={port}" for name, port in self._ports.items()]
        return self._run(command, self._accepts_puts, os.environ | self.env)

    def new_prefix(self):
        """An address that no other test uses, and an obstore client for it."""
        prefix = uuid.uuid4().hex
        return f"s3://{BUCKET}/{prefix}", self._client(prefix)

    def _client(self, prefix=None):
        return S3Store(
            BUCKET,
            prefix=prefix,
            endpoint=self.env["AWS_ENDPOINT_URL"],
            region=self.env["AWS_REGION"],
            access_key_id=self.env["AWS_ACCESS_KEY_ID"],
            secret_access_key=self.env["AWS_SECRET_ACCESS_KEY"],
            client_options={"allow_http": True, "timeout": "60s"},
            retry_config={"max_retries": 0},
        )

    def _accepts_puts(self):
        """The first put makes the bucket, and the next ones stall until the volumes are there."""
        with contextlib.suppress(BaseError, OSError):
            for number in range(3):
                self._client().put(f"warm-up/{number}", bytes(100_000))
            return True


class Relay:
    """Forwards a loopback port to another. `down` takes a shared server away from one test."""

    def __init__(self, target_port):
        (self.port,) = free_ports(1)
        self.target_port = target_port  # Of new connections.
        self.pause = 0  # Seconds to wait after each piece, for a slow link.
        self._sockets = []
        self.flowing = threading.Event()  # Cleared, the server takes requests and never answers.
        self.flowing.set()
        self.held = []

    def up(self):
        listener = socket.create_server(("127.0.0.1", self.port))
        self._sockets.append(listener)
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()
        return self

    def down(self):
        while self._sockets:
            with contextlib.suppress(OSError), self._sockets.pop(0) as each:
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                caller = listener.accept()[0]
                ends = caller, socket.create_connection(("127.0.0.1", self.target_port))
                self._sockets += ends
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._pump, args=pair, daemon=True).start()

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if not self.flowing.is_set():
                    self.held.append(data)
                    self.flowing.wait()
                sink.sendall(data)
                time.sleep(self.pause)
            sink.shutdown(socket.SHUT_WR)
