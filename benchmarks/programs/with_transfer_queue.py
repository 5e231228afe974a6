"""TransferQueue's side of `exchange`, with its default storage. Run it through `tests/ray/run`."""

import time
from typing import Any

import transfer_queue
from omegaconf import OmegaConf
from tensordict import TensorDict

import ray
from benchmarks.programs import exchange
from benchmarks.programs.stopwatch import job

# Its own StreamingDataset sleeps for a whole second when no batch is ready.
_POLL_SECONDS = 0.01


def _client(options: dict[str, Any]) -> Any:
    if not ray.is_initialized():
        ray.init(options["ray"], log_to_driver=False)
        transfer_queue.init()
    return transfer_queue.get_client()


class Producer:
    def __init__(self, options: dict[str, Any], queue: str) -> None:
        self._client, self._queue = _client(options), queue

    def put(self, rows: Any) -> None:
        batch = TensorDict({"input_ids": rows}, batch_size=len(rows))
        self._client.put(batch, partition_id=self._queue)


class Reader:
    def __init__(self, options: dict[str, Any], queue: str, number: int) -> None:
        self._client, self._queue = _client(options), queue

    def next(self) -> Any:
        asked = {"batch_size": exchange.ROWS, "partition_id": self._queue, "task_name": "read"}
        while not (found := self._client.get_meta(["input_ids"], **asked)).size:
            time.sleep(_POLL_SECONDS)
        ids = self._client.get_data(found)["input_ids"]
        return ids.values().view(exchange.ROWS, -1) if ids.is_nested else ids


if __name__ == "__main__":
    cluster = ray.init(num_cpus=8, include_dashboard=False, _node_ip_address="127.0.0.1")
    transfer_queue.init(OmegaConf.create({"controller": {"polling_mode": True}}))
    options = job() | {"ray": cluster.address_info["address"]}
    # Its rows are numbered across all partitions, so those of earlier queues would slow it down.
    exchange.measure(Producer, Reader, options, transfer_queue.get_client().clear_partition)
    ray.shutdown()
