"""The other ways to the same batches: dicts of writable int64 ids and masks."""

import socket
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import datasets
import grpc
import numpy as np
import torch
from numpy.typing import NDArray
from pyarrow import flight
from torch.utils.data import DataLoader

from benchmarks.programs.plain_servers import MESSAGE_ROWS
from benchmarks.programs.stopwatch import SEQ_LEN

Batches = Iterator[dict[str, torch.Tensor]]


def from_flight(client: Any, ticket: bytes, batch_size: int) -> Batches:
    for chunk in client.do_get(flight.Ticket(ticket)):
        columns = (column.flatten().to_numpy() for column in chunk.data.columns)
        yield from _batches(batch_size, *columns)


def from_socket(port: int, batch_size: int) -> Batches:
    buffer = np.empty(MESSAGE_ROWS * SEQ_LEN, np.int32)
    with socket.create_connection(("127.0.0.1", port)) as connection:
        while size := connection.recv_into(buffer.data, buffer.nbytes, socket.MSG_WAITALL):
            yield from _batches(batch_size, buffer[: size // buffer.itemsize])


def from_unary_calls(channel: grpc.Channel, rows: int, batch_size: int) -> Batches:
    call: Any = channel.unary_unary("/Plain/Rows")
    for start in range(0, rows, batch_size):
        data = call(f"{start} {start + batch_size}".encode())
        yield from _batches(batch_size, np.frombuffer(data, np.int32))


def save_dataset(ids: NDArray[np.int32], folder: Path) -> Any:
    """Memory-mapped, as `map` leaves one."""
    columns = {"input_ids": ids, "attention_mask": np.ones(ids.shape, np.int8)}
    datasets.Dataset.from_dict(columns).save_to_disk(folder)
    return datasets.load_from_disk(folder).with_format("torch")


def from_dataset(dataset: Any, batch_size: int) -> Iterable[Any]:
    """One look-up for a whole batch, which is faster than collating rows."""
    slices = [slice(start, start + batch_size) for start in range(0, len(dataset), batch_size)]
    return DataLoader(dataset, batch_size=None, sampler=slices)


def _batches(batch_size: int, ids: NDArray[Any], mask: NDArray[Any] | None = None) -> Batches:
    """One copy a message. Its batches are views, which is the cheapest that they can be."""
    ids = ids.astype(np.int64).reshape(-1, SEQ_LEN)
    mask = np.ones_like(ids) if mask is None else mask.astype(np.int64).reshape(ids.shape)
    for start in range(0, len(ids), batch_size):
        rows = slice(start, start + batch_size)
        yield {
            "input_ids": torch.from_numpy(ids[rows]),
            "attention_mask": torch.from_numpy(mask[rows]),
        }
