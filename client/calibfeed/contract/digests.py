"""How client and server know a file: by its digest, and by what the file system says of it."""

import hashlib
import os
from pathlib import Path

# Until a file is hashed, it is known by its size and by so many of its first bytes.
HEAD_BYTES = 64 * 1024
# A large buffer starts 16 bytes into a page. On AMD's Zen 3, the kernel takes five times as long to
# copy a file to a place that is 1 to 31 bytes into one. So the buffer's first bytes are skipped.
_UNUSED_BYTES = 64


def signature_of(stat: os.stat_result) -> str:
    """A text that changes whenever the file is written to or replaced."""
    return f"{stat.st_ino}:{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        # Clearing a large buffer for each of many small files would cost more than hashing them.
        size = min(1 << 20, 4096 + os.fstat(file.fileno()).st_size)
        buffer = memoryview(bytearray(_UNUSED_BYTES + size))[_UNUSED_BYTES:]
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
    return digest.hexdigest()
