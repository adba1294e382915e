"""The calls that a sweep disturbs, and what they must leave behind."""

import functools
from dataclasses import dataclass, field

import torch

from support import devices
from support.bits import assert_ranks_hold
from support.models import Llama
from support.reference import slices
from support.saved import read_ranks

MODEL = Llama(head_dim=8, layers=1)
RANKS = 3


@dataclass(frozen=True)
class Call:
    verb: str
    """load, load_into, save (after a load), reshard or transfer."""
    options: dict = field(default_factory=dict)
    device: devices.Device = devices.CPU
    variant: str = ""
    """For the scene to interpret."""


@functools.cache
def expected_slices(dtype=None):
    return slices(MODEL.hf_tensors(), MODEL, RANKS, dtype=dtype)


def expected_targets(call):
    """By rank. In a transfer, rank 0 wants nothing, and the others all of the model."""
    if call.verb == "transfer":
        return [{}, *slices(MODEL.hf_tensors(), MODEL, 1, RANKS - 1, torch.float16)]
    return expected_slices(torch.float16) if call.verb == "load_into" else [{}] * RANKS


def assert_dumps_hold(place, kind, expected, but=None):
    """A library's rank leaves the bytes of its tensors, in the order of their names."""
    for rank, tensors in enumerate(expected):
        if rank == but:
            continue
        parts = [tensors[name].contiguous().view(torch.uint8).numpy() for name in sorted(tensors)]
        is_right = (place / f"{rank}.{kind}").read_bytes() == b"".join(parts)
        assert is_right, f"rank {rank} has other bytes as its {kind} tensors"


def assert_result(call, place):
    """For a call that succeeded."""
    if call.verb in ("save", "reshard"):
        assert_ranks_hold(read_ranks(place / "out"), expected_slices())
        assert (place / "out" / "tpload.json").exists()
        assert not (place / "out" / "tpload.unfinished").exists()
    elif call.verb == "load":
        assert_dumps_hold(place, "loaded", expected_slices())
    else:
        assert_dumps_hold(place, "target", expected_targets(call))
