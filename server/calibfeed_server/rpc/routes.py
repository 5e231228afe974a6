"""Binds each RPC to the method of its name, behind what all calls share.

That is: the token check, parsing, metrics, and typed errors as statuses.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.wire.framing import UploadPiece, WholePut
from calibfeed.contract.wire.status import BRIEF_TRAILER, ERROR_TRAILER, to_status
from calibfeed.v1 import service_pb2
from calibfeed_server.rpc.auth import Forbidden, authorize
from calibfeed_server.rpc.heartbeats import with_heartbeats
from calibfeed_server.runtime import failures, logs, metrics
from calibfeed_server.runtime.settings import Settings

SERVICE = service_pb2.DESCRIPTOR.services_by_name["CalibfeedService"]

# The methods whose requests are too large to be copied by protobuf.
_OWN_PARSERS = {"Upload": UploadPiece.parse, "PutAtOnce": WholePut.parse, "PutEach": WholePut.parse}


def route(settings: Settings, parts: Sequence[object]) -> Any:
    """A generic handler for the whole service, from objects that each implement some RPCs."""
    handlers = {}
    for method in SERVICE.methods:
        (handler,) = (getattr(part, method.name) for part in parts if hasattr(part, method.name))
        # gRPC reads a single request whole before its handler can look at the token. On the wire
        # such a request is a stream of one message, and a stream is read only on demand.
        if method.server_streaming:
            kind: Callable[..., Any] = grpc.stream_stream_rpc_method_handler
        else:
            kind = grpc.stream_unary_rpc_method_handler
        handlers[method.name] = kind(_Route(settings, method, handler).call)
    return grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)


class _Route:
    def __init__(
        self, settings: Settings, method: MethodDescriptor, handler: Callable[..., Any]
    ) -> None:
        self._settings = settings
        self._method = method
        self._handler = handler
        self._parser = _OWN_PARSERS.get(method.name, GetMessageClass(method.input_type).FromString)
        self._latency = metrics.LATENCY.labels(method.name)
        self._succeeded = metrics.CALLS.labels(method.name, "OK")

    async def call(self, request: Any, context: Any) -> bytes | None:
        try:
            authorize(self._settings, context.invocation_metadata(), self._handler)
            response = await self._respond(request, context)
        except asyncio.CancelledError:
            metrics.CALLS.labels(self._method.name, "CANCELLED").inc()
            raise
        except grpc.aio.AbortError:
            raise
        except Exception as error:
            await self._abort(error, context)
            raise
        self._succeeded.inc()
        return response

    async def _respond(self, request: Any, context: Any) -> bytes | None:
        started, first = time.monotonic(), True
        if self._method.client_streaming:
            parsed = (self._parse(data) async for data in request)
        elif isinstance(data := await context.read(), bytes):
            parsed = self._parse(data)
        else:
            raise InvalidRequest(f"The call ended without its {self._method.input_type.name}.")
        answer = self._handler(parsed, context)
        if not self._method.server_streaming:
            response = _serialized(await answer)
            self._latency.observe(time.monotonic() - started)
            return response
        if self._method.name == "Prepare":
            answer = with_heartbeats(answer, self._settings.heartbeat_seconds)
        # Left to gRPC, the generator of a cancelled stream would be closed only when collected.
        async with contextlib.aclosing(answer):
            async for message in answer:
                if first:
                    self._latency.observe(time.monotonic() - started)
                    first = False
                with _unless_gone():
                    await context.write(_serialized(message))
        return None

    def _parse(self, data: bytes) -> Any:
        try:
            return self._parser(data)
        except DecodeError:
            raise InvalidRequest(f"This is not a {self._method.input_type.name}.") from None

    async def _abort(self, error: Exception, context: Any) -> None:
        failure = failures.typed(error)
        code, message, kind = to_status(failure)
        if isinstance(error, Forbidden):
            code = grpc.StatusCode.PERMISSION_DENIED
        metrics.CALLS.labels(self._method.name, code.name).inc()
        logs.event(
            "refused", method=self._method.name, caller=context.peer(), **failures.for_log(failure)
        )
        trailers = [(ERROR_TRAILER, kind)]
        if isinstance(failure, failures.BriefOutage):
            trailers.append((BRIEF_TRAILER, "1"))
        with _unless_gone():
            await context.abort(code, message, tuple(trailers))


@contextlib.contextmanager
def _unless_gone() -> Iterator[None]:
    """Ends a call whose caller has left, if gRPC's own cancellation has not arrived yet."""
    try:
        yield
    except (grpc.aio.InternalError, asyncio.InvalidStateError):
        raise asyncio.CancelledError from None


def _serialized(message: Any) -> bytes:
    return message if isinstance(message, bytes) else bytes(message.SerializeToString())
