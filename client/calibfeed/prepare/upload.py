"""Sends the files that a server lacks."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from pathlib import Path
from typing import Any

import grpc

from calibfeed.contract.digests import HEAD_BYTES
from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.recipe import File
from calibfeed.contract.wire.status import RECEIVED_HEADER, verdict
from calibfeed.prepare.progress import Progress
from calibfeed.prepare.staging import unreadable
from calibfeed.transport.cancellation import cancelling
from calibfeed.v1.dataset_pb2 import UploadRequest

CHUNK_BYTES = 1024**2
# Enough to hide the round trips of a folder of small files.
AT_ONCE = 4


def upload(stub: Any, metadata: Any, files: list[tuple[File, Path]], progress: Progress) -> None:
    progress.begin_upload(sum(file.size for file, _ in files))
    for start in range(0, len(files), AT_ONCE):
        group = [
            Chunks(path, file.size, _known(file.digest), progress.sent)
            for file, path in files[start : start + AT_ONCE]
        ]
        with contextlib.ExitStack() as stack:
            calls = [chunks.start(stub, metadata) for chunks in group]
            for call in calls:
                stack.enter_context(cancelling(call))
            for chunks, call in zip(group, calls, strict=True):
                chunks.wait_for(call)


def _known(digest: str) -> "Future[str]":
    future: Future[str] = Future()
    future.set_result(digest)
    return future


class Chunks(Iterable[UploadRequest | bytes]):
    """One upload's messages. It keeps a read error, which gRPC would take for a lost link.

    If the digest is still being worked out, the upload is an offer, and the digest comes last.
    """

    def __init__(
        self, path: Path, size: int, digest: "Future[str]", sent: Callable[[int], None]
    ) -> None:
        self.size = size
        self.digest = digest
        self.complete = False  # Whether the server has asked for every message.
        self.withdrawn = False
        self._known = digest.result() if digest.done() else ""
        self._path = path
        self._sent = sent
        self._error: OSError | None = None
        self._call: Future[Any] = Future()

    def start(self, stub: Any, metadata: Any) -> Any:
        self._call.set_result(call := stub.Upload.future(iter(self), metadata=metadata))
        return call

    def __iter__(self) -> Iterator[UploadRequest | bytes]:
        try:
            yield from self._pieces()
            if not self._known:
                yield UploadRequest(digest=self.digest.result())
            self.complete = True
        except OSError as error:
            self._error = error
        except CancelledError:
            # Hashing failed, and the server refuses an offer without a digest.
            yield UploadRequest(withdrawn=self.withdrawn)

    def _pieces(self) -> Iterator[UploadRequest | bytes]:
        with self._path.open("rb") as stream:
            head = stream.read(HEAD_BYTES)
            waits, count = self.size > CHUNK_BYTES, len(head)
            yield UploadRequest(digest=self._known, size=self.size, data=head, resumes=waits)
            # The server sends its headers once it wants the rest, from one rank of many.
            headers = dict(self._call.result().initial_metadata() or ()) if waits else {}
            if received := int(headers.get(RECEIVED_HEADER, 0)):
                self._sent(stream.seek(received))
                count = 0
            while not self.withdrawn and (data := stream.read(CHUNK_BYTES - count)):
                yield data
                self._sent(count + len(data))
                count = 0
            if count:
                self._sent(count)

    def wait_for(self, call: "grpc.Future[object]") -> None:
        try:
            call.result()
        except grpc.RpcError as error:
            if self._error is not None:
                raise unreadable(self._error) from None
            if isinstance(refusal := verdict(error), InvalidRequest):
                # The server knows the file only by its digest.
                raise InvalidRequest(f"{self._path} could not be uploaded. {refusal}") from None
            raise
