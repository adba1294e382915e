"""Checks what a contender loaded against torch's own slices and casts."""

import zlib

import torch

from workloads import Job

Fingerprints = dict[str, tuple[torch.dtype, tuple[int, ...], int]]


def fingerprints(tensors: dict[str, torch.Tensor]) -> Fingerprints:
    return {
        name: (each.dtype, tuple(each.shape), zlib.crc32(each.cpu().view(torch.uint8).numpy().data))
        for name, each in tensors.items()
    }


def expected_fingerprints(job: Job) -> list[Fingerprints]:
    ranks: list[Fingerprints] = [{} for _ in range(job.ranks)]
    for weight in job.workload.model.weights():
        whole = weight.values().to(job.workload.dtype)
        for rank, held in enumerate(ranks):
            held |= fingerprints({weight.name: whole[weight.index(rank, job.ranks)].contiguous()})
    return ranks


def require_equal(contender: str, found: list[Fingerprints], wanted: list[Fingerprints]) -> None:
    for rank, (held, expected) in enumerate(zip(found, wanted, strict=True)):
        for name, fingerprint in expected.items():
            if held.get(name) != fingerprint:
                raise SystemExit(f"{contender}: {name} is wrong or missing on rank {rank}")
