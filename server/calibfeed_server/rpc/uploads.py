"""The Upload RPC.

An upload whose first message has no digest is an offer: its sender is still hashing the file. It is
taken only if no file of that size and start has come before, so known bytes are not sent again.
An upload that is cut off leaves its bytes for the next sender of such a file to go on from.
"""

import asyncio
import errno
import hashlib
import secrets
from collections.abc import AsyncIterator
from typing import Any

from calibfeed.contract.digests import HEAD_BYTES
from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.plurals import counted
from calibfeed.contract.recipe import check_digest
from calibfeed.contract.wire.framing import UploadPiece
from calibfeed.contract.wire.status import RECEIVED_HEADER
from calibfeed.v1 import dataset_pb2 as pb
from calibfeed_server.rpc.incoming import next_piece
from calibfeed_server.rpc.upload_turns import Turn, Turns
from calibfeed_server.rpc.upload_writer import UploadWriter
from calibfeed_server.runtime import logs, metrics
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.store.local.cache import Cache
from calibfeed_server.store.local.uploads import Incoming, check_size
from calibfeed_server.store.scratch import closed_in_thread

# A smaller file is not offered, so no note is kept of it.
_LEAST_OFFERED_BYTES = 1024**2


class UploadRpcs:
    def __init__(self, settings: Settings, cache: Cache) -> None:
        self._settings = settings
        self._cache = cache
        self._turns = Turns()
        self._sizes: dict[Incoming, int] = {}  # Of the files that are on their way.

    async def Upload(self, pieces: AsyncIterator[UploadPiece], context: Any) -> pb.UploadResponse:
        if (opening := await next_piece(pieces)) is None:
            raise InvalidRequest("An upload starts with a message that gives the digest and size.")
        first = opening.request
        check_size(first.size, "The file", self._settings)
        likeness = _likeness(first)
        if first.digest or not likeness:
            check_digest(first.digest)
        # By its likeness, the sender of a digest also waits for an offer of the same file.
        async with self._turns.take([key for key in (likeness, first.digest) if key]) as turn:
            if await self._cache.in_thread(self._is_wanted, first.digest, likeness):
                try:
                    digest = await self._receive(first, pieces, turn, context)
                except OSError as error:
                    # Other writers took the room. Prepare will ask for the file again.
                    is_full = error.errno == errno.ENOSPC
                    if not (
                        is_full and (await self._cache.collect(at_least=first.size)).freed_bytes
                    ):
                        raise
                    digest = None
                if digest:
                    logs.event("uploaded", digest=digest, bytes=first.size, caller=context.peer())
                    await self._cache.count_upload(first.size)
        return pb.UploadResponse()

    def _is_wanted(self, digest: str, likeness: str) -> bool:
        """Whether to take the bytes. Notes the likeness, so that a later offer is declined."""
        self._cache.lay_out()
        mark = secrets.token_hex(8)
        new = bool(likeness) and self._cache.memo.put_shared(["upload", likeness], mark) == mark
        return not self._cache.uploads.has(digest) if digest else new

    async def _receive(
        self,
        first: pb.UploadRequest,
        rest: AsyncIterator[UploadPiece],
        turn: Turn,
        context: Any,
    ) -> str | None:
        """Stores the file if its bytes have the digest that its sender gives, and returns that.

        Returns None if a faster caller has brought it, or if it is to be sent again from its start.
        """
        uploads, likeness = self._cache.uploads, _likeness(first)
        start = uploads.path_of_start(likeness)
        async with closed_in_thread(uploads.receive()) as incoming:
            resumed, digest, turn.file = 0, None, incoming.path
            self._sizes[incoming] = first.size
            try:
                if likeness and first.resumes:
                    others = [slow.file for slow in turn.overtakes if slow.file]
                    await asyncio.to_thread(incoming.go_on_from, start, others)
                resumed = incoming.size
                await self._cache.free_disk(sum(n - each.size for each, n in self._sizes.items()))
                await context.send_initial_metadata([(RECEIVED_HEADER, str(resumed))])
                digest = await self._copy(first, rest, turn, incoming)
            except OSError:
                turn.file = None
                raise
            finally:
                del self._sizes[incoming]
                whole = incoming.size == first.size and digest is not None
                stored = first.digest and uploads.path(first.digest).exists()
                needless = whole or stored or turn.overtaken or incoming.size <= HEAD_BYTES
                if likeness and turn.file and not needless:
                    incoming.set_aside(start)
                    await self._cache.count_upload(incoming.size)
            if digest is None:
                return None
            if incoming.size < first.size and likeness:
                raise InvalidRequest(
                    f"The upload ended after {incoming.size:,} of its {first.size:,} bytes. If the "
                    "file was being written, try again once it is complete."
                )
            if resumed and incoming.digest != check_digest(digest):
                for slow in turn.overtakes:  # They may be sending another file of this likeness.
                    slow.file = None
                return None
            start.unlink(missing_ok=True)
            return await self._cache.in_thread(incoming.commit, check_digest(digest))

    async def _copy(
        self,
        first: pb.UploadRequest,
        rest: AsyncIterator[UploadPiece],
        turn: Turn,
        incoming: Incoming,
    ) -> str | None:
        """Writes what is sent. Returns the digest that was given, or None if nothing is wanted."""
        digest = first.digest
        piece: UploadPiece | None = UploadPiece(first, memoryview(first.data))
        if incoming.size:
            piece = UploadPiece(pb.UploadRequest(), memoryview(b""))
        async with UploadWriter(incoming) as writer:
            while piece is not None:
                data, digest = piece.data, digest or piece.request.digest
                if piece.request.withdrawn:
                    turn.file = None
                    return None
                if turn.overtaken and digest and self._cache.uploads.path(digest).exists():
                    return None
                turn.received(writer.size + len(data))
                if writer.size + len(data) > first.size:
                    raise InvalidRequest(
                        f"The upload is longer than its {counted(first.size, 'byte')}."
                    )
                metrics.RECEIVED_BYTES.inc(len(data))
                await writer.write(data)
                piece = await next_piece(rest)
            turn.received_all()
        return digest


def _likeness(first: pb.UploadRequest) -> str:
    """What is known of a large file before its digest. Empty if the message lacks its start."""
    head = first.data[:HEAD_BYTES]
    if first.size < _LEAST_OFFERED_BYTES or len(head) < HEAD_BYTES:
        return ""
    return f"{first.size}:{hashlib.sha256(head).hexdigest()}"
