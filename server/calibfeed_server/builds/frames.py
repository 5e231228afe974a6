"""Messages between a server's own processes: each is its length in eight bytes, then its bytes."""

import io

_LENGTH_BYTES = 8


def header(size: int) -> bytes:
    return size.to_bytes(_LENGTH_BYTES, "little")


def send(stream: io.RawIOBase, *parts: bytes | bytearray) -> None:
    """Writes the parts as one message, without joining them."""
    for part in (header(sum(map(len, parts))), *parts):
        rest = memoryview(part)
        while rest:
            rest = rest[stream.write(rest) :]


def receive(stream: io.RawIOBase) -> bytearray:
    """The next message. Raises EOFError if the other process has ended."""
    return _exactly(stream, int.from_bytes(_exactly(stream, _LENGTH_BYTES), "little"))


def _exactly(stream: io.RawIOBase, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        try:
            count = stream.readinto(rest)
        except ConnectionError:
            count = 0
        if not count:
            raise EOFError
        rest = rest[count:]
    return data
