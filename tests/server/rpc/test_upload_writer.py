import asyncio
import errno
import hashlib
import random

import pytest
from google.protobuf.message import DecodeError

from calibfeed.contract.wire.framing import UploadPiece
from calibfeed.v1.dataset_pb2 import UploadRequest
from calibfeed_server.rpc.upload_writer import UploadWriter
from calibfeed_server.runtime.settings import MIB, Settings
from calibfeed_server.store.local.uploads import Incoming, Uploads
from calibfeed_server.store.scratch import Scratch


@pytest.fixture
def uploads(tmp_path):
    return Uploads(tmp_path, Scratch(tmp_path / "tmp"), Settings())


@pytest.mark.parametrize("cancelled", [None, "in the block", "at its end"])
def test_all_pieces_are_written_in_order_however_the_upload_ends(uploads, cancelled):
    rng = random.Random(0)
    pieces = [rng.randbytes(rng.choice([0, 1, 5000, MIB])) for _ in range(60)]

    async def send(incoming):
        async with UploadWriter(incoming) as writer:
            for piece in pieces:
                await writer.write(memoryview(piece))
                assert writer.size - incoming.size <= 8 * MIB
            if cancelled == "in the block":
                raise asyncio.CancelledError
            if cancelled == "at its end":
                asyncio.current_task().cancel()  # It arrives while the block's end waits.

    async def scenario(incoming):
        sending = asyncio.create_task(send(incoming))
        await asyncio.wait([sending])
        assert sending.cancelled() if cancelled else sending.result() is None
        path, digest = incoming.finish(None)
        assert path.read_bytes() == b"".join(pieces)
        assert digest == hashlib.sha256(b"".join(pieces)).hexdigest()

    with uploads.receive() as incoming:
        asyncio.run(scenario(incoming))


@pytest.mark.parametrize("pieces", [1, 20])
def test_a_full_disk_is_raised_even_for_the_last_piece(uploads, pieces):
    async def send(incoming):
        async with UploadWriter(incoming) as writer:
            for _ in range(pieces):
                await writer.write(memoryview(bytes(MIB)))

    with open("/dev/full", "wb", buffering=0) as full, pytest.raises(OSError) as raised:
        asyncio.run(send(Incoming(uploads, full)))
    assert raised.value.errno == errno.ENOSPC


@pytest.mark.parametrize("size", [0, 1, 127, 128, 16_384, 3 * MIB])
@pytest.mark.parametrize("fields", [{}, {"digest": "ab"}, {"size": 7}, {"withdrawn": True}])
def test_a_piece_holds_what_protobuf_wrote(size, fields):
    sent = UploadRequest(data=random.Random(size).randbytes(size), **fields)
    request, data = UploadPiece.parse(sent.SerializeToString())
    request.data = bytes(data)
    assert request == sent


def test_a_piece_that_is_cut_off_is_refused():
    whole = UploadRequest(data=bytes(300)).SerializeToString()
    for size in (1, 2, 3, len(whole) - 1):
        with pytest.raises(DecodeError):
            UploadPiece.parse(whole[:size])
