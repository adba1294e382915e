"""Writes a model's files, each format with its own library."""

import functools
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from models import Model, Weight
from ranks import Rank, on_ranks

Format = Literal["safetensors", "pth", "dcp"]


def write_checkpoint(folder: Path, model: Model, form: Format, files: int) -> Path:
    """A `pth` or `dcp` file holds one tensor-parallel rank's slices."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(model.config()))
    if form == "safetensors":
        _write_safetensors(folder, model, files)
    elif form == "pth":
        _write_pth(folder, model, files)
    else:
        on_ranks(files, "cpu", functools.partial(_write_dcp, folder, model))
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())  # Or the write-back would run beside the first timings.
    return folder


def _write_safetensors(folder: Path, model: Model, files: int) -> None:
    groups: list[list[Weight]] = [[] for _ in range(files)]
    total, done = model.tensor_bytes(), 0
    for weight in model.weights():
        groups[done * files // total].append(weight)
        done += weight.byte_count()
    weight_map = {}
    for number, group in enumerate(groups, 1):
        name = f"model-{number:05}-of-{files:05}.safetensors"
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
            tensors = dict(threads.map(lambda each: (each.name, each.values()), group))
        save_file(tensors, folder / name, {"format": "pt"})
        weight_map.update({each.name: name for each in group})
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _write_pth(folder: Path, model: Model, files: int) -> None:
    shards: list[dict[str, torch.Tensor]] = [{} for _ in range(files)]
    for weight in model.weights():
        whole = weight.values()
        for rank, shard in enumerate(shards):
            part = whole[weight.index(rank, files)]
            shard[weight.name] = part.clone(memory_format=torch.contiguous_format)
    for rank, shard in enumerate(shards):
        torch.save(shard, folder / f"consolidated.{rank:02}.pth")


def placement_of(weight: Weight) -> list[Replicate | Shard]:
    return [Replicate() if weight.split_axis is None else Shard(weight.split_axis)]


def _write_dcp(folder: Path, model: Model, rank: Rank) -> None:
    mesh = init_device_mesh("cpu", (rank.count,))
    state = {
        weight.name: distribute_tensor(
            weight.values(), mesh, placement_of(weight), src_data_rank=None
        )
        for weight in model.weights()
    }
    dcp.save(state, checkpoint_id=folder)  # type: ignore[attr-defined]
