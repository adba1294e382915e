"""Which part of the whole tensor a DTensor's placements give this rank."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

import torch

from tpload._errors import RequestError

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


class Region(NamedTuple):
    """Along each axis, the rank holds these runs of the whole tensor, end to end."""

    whole_shape: tuple[int, ...]
    runs: list[list[range]]


def is_dtensor(tensor: torch.Tensor) -> TypeGuard[DTensor]:
    # Importing the module takes a second, and whoever has a DTensor has done so.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def with_local_part(like: torch.Tensor, local: torch.Tensor) -> torch.Tensor:
    """`local`, distributed as `like` is."""
    if not is_dtensor(like):
        return local
    return type(like).from_local(
        local, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )


def region_of(name: str, tensor: torch.Tensor) -> Region | None:
    if not is_dtensor(tensor):
        return None
    from torch.distributed.tensor.placement_types import Shard, _StridedShard

    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None:
        return Region(tuple(tensor.shape), [[]])
    runs = [[range(extent)] for extent in tensor.shape]
    for placement, count, index in zip(
        tensor.placements, tensor.device_mesh.shape, coordinate, strict=True
    ):
        if isinstance(placement, Shard | _StridedShard):
            sections = int(getattr(placement, "split_factor", 1))
            runs[placement.dim] = [
                run
                for section in range(sections)
                for run in _chunk(_chunk(runs[placement.dim], sections, section), count, index)
            ]
        elif not placement.is_replicate():
            raise RequestError(f"{name!r} is placed as {placement}; only shards and replicas load")
    shape = tuple(sum(map(len, axis)) for axis in runs)
    if shape != local_part(tensor).shape:
        raise RequestError(
            f"{name!r} has the local shape {tuple(local_part(tensor).shape)}, where its placements "
            f"give {shape}; shard it as torch.chunk does"
        )
    return Region(tuple(tensor.shape), runs)


def cut_out(whole: torch.Tensor, region: Region) -> torch.Tensor:
    """A copy of that part."""
    if region.runs == [[]]:
        return whole.new_empty(0)
    for axis, runs in enumerate(region.runs):
        parts = [whole.narrow(axis, run.start, len(run)) for run in runs or [range(0)]]
        whole = parts[0] if len(parts) == 1 else torch.cat(parts, axis)
    return whole.clone(memory_format=torch.contiguous_format)


def _chunk(runs: list[range], count: int, index: int) -> list[range]:
    """As torch.chunk cuts: the last chunks are short, or empty."""
    size = -(-sum(map(len, runs)) // count)
    begin = index * size
    chunk = []
    for run in runs:
        if part := run[max(begin, 0) : max(begin + size, 0)]:
            chunk.append(part)
        begin -= len(run)
    return chunk
