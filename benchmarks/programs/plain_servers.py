"""Serves one array from memory in the plainest ways, until standard input closes."""

import asyncio
import json
import socket
import sys
import threading
from typing import Any

import grpc
import numpy as np
import pyarrow as pa
import uvloop
from numpy.typing import NDArray
from pyarrow import flight

from benchmarks.programs.stopwatch import job

MESSAGE_ROWS = 64

Ids = NDArray[np.int32]


class _Flight(flight.FlightServerBase):  # type: ignore[misc]
    """Python runs once a stream. Arrow's C++ sends the batches."""

    def __init__(self, ids: Ids) -> None:
        super().__init__("grpc://127.0.0.1:0")
        self._tables = {
            b"wide": _table(input_ids=ids.astype(np.int64), mask=np.ones(ids.shape, np.int8)),
            b"narrow": _table(input_ids=ids),
        }

    def do_get(self, context: Any, ticket: Any) -> Any:
        return flight.RecordBatchStream(self._tables[ticket.ticket])


def _table(**columns: NDArray[Any]) -> Any:
    lists = {
        name: pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
        for name, values in columns.items()
    }
    return pa.Table.from_batches(pa.table(lists).to_batches(MESSAGE_ROWS))


def _send_to_each(listener: socket.socket, ids: Ids) -> None:
    while True:
        with listener.accept()[0] as connection:
            connection.sendall(ids.data)


async def _serve(ids: Ids) -> None:
    async def rows(request: bytes, context: Any) -> bytes:
        start, stop = map(int, request.split())
        return ids[start:stop].tobytes()

    methods: dict[str, Any] = {"Rows": grpc.unary_unary_rpc_method_handler(rows)}
    unary = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Plain", methods)])
    listener, arrow = socket.create_server(("127.0.0.1", 0)), _Flight(ids)
    threading.Thread(target=_send_to_each, args=(listener, ids), daemon=True).start()
    ports = {
        "unary": unary.add_insecure_port("127.0.0.1:0"),
        "socket": listener.getsockname()[1],
        "flight": arrow.port,
    }
    await unary.start()
    print("ports", json.dumps(ports), flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    uvloop.run(_serve(np.load(job()["ids"])))
