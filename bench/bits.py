"""Checks what a contender loaded against torch's own slices and casts."""

import functools
import os
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import torch

from models import Model, Weight
from ranks import LoadError

Fingerprint = tuple[torch.dtype, tuple[int, ...], int]
Fingerprints = dict[str, Fingerprint]


def _fingerprint(tensor: torch.Tensor) -> Fingerprint:
    data = tensor.cpu().contiguous().view(torch.uint8).numpy().data
    return tensor.dtype, tuple(tensor.shape), zlib.crc32(data)


def fingerprints(tensors: Mapping[str, torch.Tensor]) -> Fingerprints:
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        return dict(zip(tensors, threads.map(_fingerprint, tensors.values()), strict=True))


@functools.cache
def expected_fingerprints(model: Model, dtype: torch.dtype, ranks: int) -> list[Fingerprints]:
    def on_each_rank(weight: Weight) -> list[Fingerprint]:
        whole = weight.values().to(dtype)
        return [_fingerprint(whole[weight.index(rank, ranks)]) for rank in range(ranks)]

    weights = {weight.name: weight for weight in model.weights()}
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        by_rank = zip(*threads.map(on_each_rank, weights.values()), strict=True)
        return [dict(zip(weights, held, strict=True)) for held in by_rank]


def require_equal(found: list[Fingerprints], wanted: list[Fingerprints]) -> None:
    for rank, (held, expected) in enumerate(zip(found, wanted, strict=True)):
        for name, fingerprint in expected.items():
            if held.get(name) != fingerprint:
                raise LoadError(f"{name} is wrong or missing on rank {rank}")
