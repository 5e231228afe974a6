"""Two pipeline stages in each model replica, fed as Megatron's schedules expect.

    torchrun --nproc-per-node 4 examples/pipeline_stages.py

Ranks 0 and 1 hold one replica, and ranks 2 and 3 another. The first stage of each needs the ids and
the last the labels, so both read the same batches. They exchange only activations and gradients.
"""

import argparse
import inspect
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.nn.functional import cross_entropy

import calibfeed

WIDTH = 16
MICRO_BATCHES = 4

Batch = dict[str, torch.Tensor]


def next_token_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()) / MICRO_BATCHES


def forward_backward_func(
    data_iterator: Iterator[Batch], model: torch.nn.Module, pipeline: DeviceMesh
) -> float:
    """One step: every micro-batch forward, then every one backward. The last stage has the loss."""
    first = pipeline.get_local_rank() == 0
    peer = pipeline.mesh.tolist()[1 if first else 0]
    in_flight = []
    for _ in range(MICRO_BATCHES):
        batch = next(data_iterator)
        if first:
            hidden = output = model(batch["input_ids"])
            dist.send(hidden.detach(), peer)
        else:
            hidden = torch.empty(*batch["labels"].shape, WIDTH)
            dist.recv(hidden, peer)
            output = next_token_loss(model(hidden.requires_grad_()), batch["labels"])
        in_flight.append((hidden, output))
    for hidden, output in in_flight:
        if first:
            gradient = torch.empty_like(hidden)
            dist.recv(gradient, peer)
            output.backward(gradient)
        else:
            output.backward()
            dist.send(hidden.grad, peer)
    return 0.0 if first else sum(output.item() for _, output in in_flight)


def main() -> None:
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "pp"))
    recipe = calibfeed.Recipe(
        calibfeed.Source(rows=inspect.getsource(argparse).split("\n\n")),  # Any Python has it.
        tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct",
        num_samples=32,
        seq_len=32,
        fit="pack",
    )
    with calibfeed.Client() as client:
        dataset = client.prepare(recipe)
    loader = dataset.loader(batch_size=2, mesh=mesh["dp"], tail="drop", extra_columns=["labels"])
    loader.verify()

    torch.manual_seed(0)
    vocab_size = dataset.manifest["model"]["vocab_size"]
    whole = torch.nn.Sequential(
        torch.nn.Embedding(vocab_size, WIDTH), torch.nn.Linear(WIDTH, vocab_size)
    )
    stage = mesh["pp"].get_local_rank()
    data_iterator, for_comparison = iter(loader), iter(loader)
    for step in range(len(loader) // MICRO_BATCHES):
        loss = forward_backward_func(data_iterator, whole[stage], mesh["pp"])
        if stage == 1:
            batches = [next(for_comparison) for _ in range(MICRO_BATCHES)]
            alone = sum(next_token_loss(whole(b["input_ids"]), b["labels"]).item() for b in batches)
            where = f"replica {mesh['dp'].get_local_rank()} step {step}"
            print(f"{where} loss {loss:.5f} (in one process: {alone:.5f})\n", end="", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
