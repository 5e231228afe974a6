import errno
import hashlib
import os
import random
import threading
import time

import numpy as np
import pytest

from calibfeed_server.runtime.settings import Settings
from calibfeed_server.store.hashed_file import HashedFile
from calibfeed_server.store.table import Row, TableWriter


def test_the_digest_is_that_of_the_file(tmp_path):
    with HashedFile(tmp_path / "file") as file:
        for size in (0, 3, 100_000, 5):
            file.write(memoryview(os.urandom(size)))
            file.start_syncing()
    data = (tmp_path / "file").read_bytes()
    assert (len(data), file.digest) == (100_008, hashlib.sha256(data).hexdigest())


class SlowHash:
    """A real SHA-256 that lags behind the writes, and notes which threads fed it."""

    def __init__(self):
        self._real, self.size, self.threads = hashlib.new("sha256"), 0, set()
        self.hexdigest = self._real.hexdigest

    def update(self, data):
        time.sleep(0.003)
        self._real.update(data)
        self.size += len(data)
        self.threads.add(threading.get_ident())


def test_a_spare_core_hashes_in_order_and_falls_little_behind(tmp_path, monkeypatch):
    rng, slow = random.Random(0), SlowHash()
    monkeypatch.setattr(hashlib, "sha256", lambda: slow)
    spare = iter([False] * 2 + [True] * 30 + [False] * 2 + [True] * 6)
    with HashedFile(tmp_path / "file", spare.__next__) as file:
        for piece in [rng.randbytes(rng.choice([0, 8, 2 * 1024**2])) for _ in range(40)]:
            file.write(piece)
            assert file.tell() - slow.size <= 10 * 1024**2
    assert file.digest == hashlib.new("sha256", (tmp_path / "file").read_bytes()).hexdigest()
    assert len(slow.threads) == 2


@pytest.mark.parametrize("pieces", [1, 20])
def test_a_full_disk_on_the_spare_core_fails_the_file(pieces):
    with pytest.raises(OSError) as raised, HashedFile("/dev/full", lambda: True) as file:
        for _ in range(pieces):
            file.write(bytes(1024**2))
    assert (raised.value.errno, file.closed) == (errno.ENOSPC, True)


def test_a_table_has_the_same_bytes_with_a_spare_core(tmp_path):
    ids, digests = np.arange(300_000, dtype=np.int32), set()
    for spare in (False, True):
        path = tmp_path / str(spare)
        with TableWriter(path, Settings(), loss_mask=False, has_spare_core=spare.__bool__) as table:
            for row in range(30):
                table.append(Row(ids + row, 0, [len(ids)], [0], [row]))
        digests |= {table.digest, hashlib.sha256(path.read_bytes()).hexdigest()}
    assert len(digests) == 1


def test_a_sync_that_fails_in_the_background_fails_the_file(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.EIO, "The disk failed")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="The disk failed"), HashedFile(tmp_path / "file") as file:
        file.start_syncing()
    assert file.closed
