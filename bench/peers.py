"""Other loaders. As a script, this is one rank of one of them, started by contenders.py."""

import os
import sys
import time
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from workloads import WORKLOADS, Weight


def safetensors_get_slice(
    checkpoint: Path, weights: list[Weight], rank: int, ranks: int
) -> dict[str, torch.Tensor]:
    tensors = {}
    with safe_open(checkpoint / "model.safetensors", framework="pt") as file:
        for weight in weights:
            # A slice is a view of the mapped file: nothing is loaded until it is copied.
            view = file.get_slice(weight.name)[weight.index(rank, ranks)]
            tensors[weight.name] = view.clone(memory_format=torch.contiguous_format)
    return tensors


PEERS = {"safetensors get_slice": safetensors_get_slice}


def run_rank(peer: str, workload: str, checkpoint: Path, rank: int, ranks: int, save: str) -> None:
    weights = WORKLOADS[workload].weights()
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // ranks))
    print("ready", flush=True)
    sys.stdin.readline()

    start = time.monotonic()
    tensors = PEERS[peer](checkpoint, weights, rank, ranks)
    print(start, time.monotonic(), flush=True)

    sys.stdin.read()  # Leaving early would free memory and a core for the ranks still loading.
    if save:
        save_file(tensors, Path(save) / f"model-rank-{rank}-part-0.safetensors")


if __name__ == "__main__":
    peer, workload, checkpoint, rank, ranks, save = sys.argv[1:]
    run_rank(peer, workload, Path(checkpoint), int(rank), int(ranks), save)
