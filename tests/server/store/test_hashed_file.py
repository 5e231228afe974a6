import errno
import hashlib
import os

import pytest

from calibfeed_server.store.hashed_file import HashedFile


def test_the_digest_is_that_of_the_file(tmp_path):
    with HashedFile(tmp_path / "file") as file:
        for size in (0, 3, 100_000, 5):
            file.write(memoryview(os.urandom(size)))
            file.start_syncing()
    data = (tmp_path / "file").read_bytes()
    assert (len(data), file.digest) == (100_008, hashlib.sha256(data).hexdigest())


def test_a_sync_that_fails_in_the_background_fails_the_file(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.EIO, "The disk failed")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="The disk failed"), HashedFile(tmp_path / "file") as file:
        file.start_syncing()
    assert file.closed
