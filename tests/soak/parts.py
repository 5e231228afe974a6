"""Parts that fail: processes, the disk and Valkey."""

import contextlib
import os
import signal
import subprocess
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import calibfeed
from harness.cluster import ValkeyServer
from harness.jobs import AS_A_USER, all_of, fill, rows_of, token_file
from harness.server import Server

FROZEN_SECONDS = 1.5


class Processes(contextlib.ExitStack):
    """Each public method is one kind of fault, of a server that the jobs are using."""

    def __init__(self, victim):
        super().__init__()
        self._victim = victim

    def a_server_is_killed(self, rng):
        self._victim.kill()
        self._victim.start()

    def a_server_freezes(self, rng):
        self._victim.process.send_signal(signal.SIGSTOP)
        time.sleep(2 * FROZEN_SECONDS)
        self._victim.process.send_signal(signal.SIGCONT)

    def a_worker_is_killed(self, rng):
        self._signal(rng, signal.SIGKILL)

    def a_worker_freezes(self, rng):
        """It never goes on. It may outlive its server, so it is killed when the soak ends."""
        self.callback(_kill_if_there, self._signal(rng, signal.SIGSTOP))

    def _signal(self, rng, number):
        while True:
            with contextlib.suppress(psutil.NoSuchProcess, IndexError):  # The pool ends spare ones.
                (worker := rng.choice(self._victim.workers())).send_signal(number)
                return worker
            time.sleep(0.1)


def _kill_if_there(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        process.kill()


class Storage(contextlib.ExitStack):
    """Each public method is one kind of fault, of a server on a small disk with a Valkey."""

    def __init__(self, folder):
        super().__init__()
        self._folder, self._disk = folder, folder / "disk"
        self._path = folder / "rows.jsonl"

    def __enter__(self):
        self._disk.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", self._disk], check=True)
        self.callback(subprocess.run, ["umount", "--lazy", self._disk], check=True)
        self._valkey = ValkeyServer(self._folder, "--appendfsync", "always").start()
        self.callback(self._valkey.kill)
        flags = {"cache_dir": self._disk / "cache", "ledger": self._valkey.url, "workers": 1}
        self.server = Server(self._folder, prefix=AS_A_USER, **flags).start()
        self.callback(self.server.stop)
        self._client = calibfeed.Client(self.server.address, timeout=120)
        return self

    def the_disk_is_full(self, rng):
        for _ in range(3):  # These can be evicted.
            self._built(rng)
        fill(self._disk, 0)
        try:
            self._built(rng)
        finally:
            (self._disk / "filler").unlink()

    def valkey_restarts(self, rng):
        table, rows = self._built(rng)
        batches = iter(table.numpy(layout="dynamic", job=uuid.uuid4().hex, batch_size=8))
        got = next(batches)["input_ids"].tolist()
        self._valkey.kill()
        with ThreadPoolExecutor(1) as pool:
            rest = pool.submit(list, batches)
            time.sleep(rng.uniform(0, 1))
            self._valkey.start()
            assert (
                got + [row for batch in rest.result() for row in batch["input_ids"].tolist()]
                == rows
            )

    def a_folder_loses_its_rights(self, rng):
        rows = token_file(self._path, 16, 256, rng.random())
        folder = self.server.cache_dir / rng.choice(["uploads", "tmp", "tables"])
        mode = os.stat(folder).st_mode
        folder.chmod(0o500)
        with pytest.raises(calibfeed.Unavailable, match="Permission denied"):
            self._client.prepare(all_of(self._path))
        folder.chmod(mode)
        assert rows_of(self._client.prepare(all_of(self._path))) == rows

    def _built(self, rng):
        rows = token_file(self._path, 64, 1024, rng.random())
        table = self._client.prepare(all_of(self._path))
        assert rows_of(table, batch_size=8) == rows
        return table, rows
