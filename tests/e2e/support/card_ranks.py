"""Three ranks of Python on real GPUs, beside torch's own NCCL. They may share one card."""

import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import tpload
from support import devices
from support.bits import assert_ranks_hold, assert_same_bits
from support.checkpoints import write_hf, write_safetensors
from support.gpu_transfers import transfer_and_compare
from support.models import Llama, random_tensors
from support.rank_checks import Checks
from support.reference import slices

MODEL = Llama()
LARGE = random_tensors({f"large.{i}": (1021, 1026) for i in range(4)}, torch.float32)
RANKS = 3
EXCHANGED = {"exchange": "always", "timeout": 60}
check = CHECKS = Checks(RANKS)


def load_and_compare(scratch, rank, group=None):
    weights = tpload.load(scratch / "llama", group=group, **EXCHANGED)
    assert weights.report["transport"] == "nccl"
    assert all(tensor.is_cuda for tensor in weights.values())
    held = {name: tensor.cpu() for name, tensor in weights.items()}
    assert_ranks_hold([held], [slices(MODEL.hf_tensors(), MODEL, RANKS)[rank]])


@check
def loads_keep_the_communicator_or_connect_again(scratch, rank):
    os.environ.update(devices.gpu().rank_environment(rank, RANKS))
    torch.cuda.set_device(rank % torch.cuda.device_count())
    load_and_compare(scratch, rank)
    load_and_compare(scratch, rank)
    if rank == 1:
        tpload.disconnect()
    load_and_compare(scratch, rank)


@check
def a_load_that_fails_midway_leaves_the_gpu_usable(scratch, rank):
    with pytest.raises(tpload.Error, match="too large for float16"):
        tpload.load(scratch / "overflowing", tp=1, dp=RANKS, dtype=torch.float16, **EXCHANGED)
    torch.cuda.synchronize()
    load_and_compare(scratch, rank)


@check
def strided_tensors_are_filled_cast_and_verified(scratch, rank):
    targets = {name: torch.zeros(1026, 1021, dtype=torch.bfloat16).cuda().t() for name in LARGE}
    tpload.load_into(targets, scratch / "large", tp=1, dp=RANKS, verify=True, **EXCHANGED)
    for name, tensor in targets.items():
        assert_same_bits(tensor.cpu().contiguous(), LARGE[name].bfloat16(), name)


@check
def a_group_of_torchs_nccl_fills_dtensors_and_goes_on_working(scratch, rank):
    group = dist.new_group(backend="nccl")
    load_and_compare(scratch, rank, group)
    mesh = DeviceMesh.from_group(group, "cuda")
    targets = {
        name: DTensor.from_local(torch.zeros(1021, 1026 // RANKS, device="cuda"), mesh, [Shard(1)])
        for name in LARGE
    }
    tpload.load_into(targets, scratch / "large", group=group, **EXCHANGED)
    assert_ranks_hold([{name: each.full_tensor().cpu() for name, each in targets.items()}], [LARGE])


@check
def transfers_go_between_gpus_and_the_host(scratch, rank):
    transfer_and_compare(scratch / "llama", rank, f"cuda:{torch.cuda.current_device()}")


def main(scratch):
    write_hf(scratch / "llama", MODEL)
    write_safetensors(scratch / "large", LARGE)
    write_safetensors(scratch / "overflowing", LARGE | {"last": torch.full((9,), 70000.0)})
    CHECKS.run(scratch)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
