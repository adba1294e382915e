"""Transfers between GPUs, for the ranks on the stand-in and for those on real cards."""

import torch
import torch.distributed as dist

import tpload
from support.bits import assert_ranks_hold
from support.models import Llama
from support.reference import slices

MODEL = Llama()


def transfer_and_compare(checkpoint, rank, gpu):
    """The first two ranks hold slices, and the last three want others; some ranks do both."""
    pair, first_wanter = dist.new_group([0, 1]), dist.get_world_size() - 3
    expected = slices(MODEL.hf_tensors(), MODEL, 3, dtype=torch.float16)[rank - first_wanter]
    for held_on, wanted_on, verify in [
        (gpu, gpu, False),
        (gpu, gpu, True),
        ("cpu", gpu, False),
        (gpu, "cpu", False),
    ]:
        source = None
        if rank < 2:
            source = tpload.load(checkpoint, group=pair, device=held_on, exchange="never")
        for is_repeat in (False, True):
            target = {name: torch.zeros_like(each).to(wanted_on) for name, each in expected.items()}
            wants = rank >= first_wanter
            report = tpload.transfer(source, target if wants else None, verify=verify, timeout=60)
            assert report["transport"] == ("gloo" if wanted_on == "cpu" else "nccl")
            assert report["reused_schedule"] or not is_repeat
            if wants:
                assert_ranks_hold([{name: each.cpu() for name, each in target.items()}], [expected])
