"""Sends a server a table that was exported as one file."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.wire.status import verdict
from calibfeed.prepare.staging import unreadable
from calibfeed.prepare.upload import CHUNK_BYTES
from calibfeed.transport.cancellation import cancelling
from calibfeed.transport.connection import Connection
from calibfeed.v1.names_pb2 import ImportRequest, ImportResponse


def import_file(connection: Connection, given: object, options: ImportRequest) -> ImportResponse:
    """Streams the file, and starts again if the connection breaks."""
    path = _plain_file(given)

    def attempt(stub: Any, _: object) -> ImportResponse:
        failures: list[OSError] = []
        call = stub.Import.future(_requests(path, options, failures), metadata=connection.metadata)
        try:
            with cancelling(call):
                response: ImportResponse = call.result()
        except grpc.RpcError as error:
            if failures:
                raise unreadable(failures[0]) from None
            if isinstance(refusal := verdict(error), InvalidRequest):
                raise InvalidRequest(f"{path} cannot be imported. {refusal}") from None
            raise
        return response

    return connection.retry(attempt)


def _plain_file(given: object) -> Path:
    if not isinstance(given, (str, os.PathLike)) or "://" in str(given) or "\0" in str(given):
        raise InvalidRequest(f"An import needs a file of this machine, not {given!r:.80}.")
    path = Path(os.path.expanduser(given))
    try:
        path.stat()
    except OSError as error:
        raise unreadable(error) from None
    if not path.is_file():
        raise InvalidRequest(f"{path} is a folder, a pipe or a device. Pass a .calibfeed file.")
    return path


def _requests(path: Path, first: ImportRequest, failures: list[OSError]) -> Iterator[ImportRequest]:
    """The messages of one import. It keeps a read error, which gRPC would take for a lost link."""
    yield first
    try:
        with path.open("rb", buffering=0) as file:
            while data := file.read(CHUNK_BYTES):
                yield ImportRequest(data=data)
    except OSError as error:
        failures.append(error)
