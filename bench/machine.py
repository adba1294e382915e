"""What the figures were measured on."""

import contextlib
import os
import platform
from importlib import metadata

import torch

from peers import PEERS
from ranks import Rank, on_ranks


def _card(rank: Rank) -> str:
    return torch.cuda.get_device_name(rank.device)


def describe_machine(device: str) -> dict[str, object]:
    versions = {"python": platform.python_version()}
    for package in sorted({peer.module for peer in PEERS}):
        with contextlib.suppress(metadata.PackageNotFoundError):  # Each workload says so.
            versions[package] = metadata.version(package)
    return {
        # Asked of a rank, so that this process never holds a CUDA context.
        "device": on_ranks(1, device, _card)[0] if device == "cuda" else device,
        "cores": len(os.sched_getaffinity(0)),
        "kernel": platform.release(),
        "versions": versions,
    }
