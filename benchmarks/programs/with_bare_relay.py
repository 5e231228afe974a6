"""The plainest durable put over gRPC, as a side of `exchange`.

The server syncs each message into a file of its own, and hands it unread to the readers in turn.
"""

import asyncio
import itertools
import multiprocessing
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import torch
import uvloop

from benchmarks.programs import exchange
from benchmarks.programs.stopwatch import job
from calibfeed_server.runtime.allocator import keep_freed_memory
from calibfeed_server.store.live.shelves import FolderShelf, create


async def _relay(folder: Path, ports: Any) -> None:
    shelf, numbers = FolderShelf(folder), itertools.count()
    waiting: list[asyncio.Queue[bytes]] = [asyncio.Queue() for _ in range(exchange.EACH)]

    async def put(data: bytes, _: Any) -> bytes:
        number = next(numbers)
        await asyncio.to_thread(create, shelf, f"relayed/{number}", data)
        waiting[number % exchange.EACH].put_nowait(data)
        return b""

    async def fetch(request: bytes, context: Any) -> None:
        reader, count = map(int, request.split())
        for _ in range(count):
            await context.write(await waiting[reader].get())

    methods = {
        "Put": grpc.unary_unary_rpc_method_handler(put),
        "Fetch": grpc.unary_stream_rpc_method_handler(fetch),
    }
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Relay", methods)])
    ports.put(server.add_insecure_port("127.0.0.1:0"))
    await server.start()
    await server.wait_for_termination()


def _serve(folder: str, ports: Any) -> None:
    keep_freed_memory()
    uvloop.run(_relay(Path(folder), ports))


class Producer:
    def __init__(self, options: dict[str, Any], queue: str) -> None:
        self._channel = grpc.insecure_channel(options["server"])
        self._put = self._channel.unary_unary("/Relay/Put")

    def put(self, rows: Any) -> None:
        self._put(rows.numpy().astype(np.uint16).tobytes())


class Reader:
    def __init__(self, options: dict[str, Any], queue: str, number: int) -> None:
        self._channel = grpc.insecure_channel(options["server"])
        request = f"{number} {options['puts']}".encode()
        self._messages = self._channel.unary_stream("/Relay/Fetch")(request)

    def next(self) -> Any:
        ids = np.frombuffer(next(self._messages), np.uint16).astype(np.int64)
        return torch.from_numpy(ids.reshape(exchange.ROWS, -1))


if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    ports = context.Queue()
    context.Process(target=_serve, args=(job()["folder"], ports), daemon=True).start()
    exchange.measure(Producer, Reader, job() | {"server": f"127.0.0.1:{ports.get(timeout=60)}"})
