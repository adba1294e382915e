"""Four ranks of Python on the stand-in, with torch's CUDA surface faked. Not a GPU run.

They are started by torch.multiprocessing, so no launcher numbers their GPUs.
"""

import gc
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import torch_cuda
import tpload
from support.bits import assert_ranks_hold, assert_same_bits
from support.checkpoints import write_hf, write_safetensors
from support.gpu_transfers import transfer_and_compare
from support.inference import mixtral_config, write_model
from support.models import Llama, random_tensors
from support.rank_checks import Checks
from support.reference import slices

MODEL = Llama()
LARGE = random_tensors({f"large.{i}": (1024, 1024) for i in range(4)}, torch.float32)
LARGE_BYTES = 16 << 20
check = CHECKS = Checks(ranks=4)


def gpu_of_load(scratch, group=None, **options):
    """Loads, compares every bit, and says where the tensors are."""
    options = {"exchange": "always", "timeout": 60} | options
    weights = tpload.load(scratch / "llama", group=group, **options)
    expected = slices(MODEL.hf_tensors(), MODEL, dist.get_world_size(group))
    held = {name: tensor.cpu() for name, tensor in weights.items()}
    assert_ranks_hold([held], [expected[dist.get_rank(group)]])
    (device,) = {tensor.device for tensor in weights.values()}
    return device.index


def nccl_events_since_last_asked():
    log = Path(os.environ["TPLOAD_STAND_IN_LOG"])
    events = [line.split()[0] for line in log.read_text().splitlines()]
    log.write_text("")
    return events


def pair_of(rank):
    return [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]


@check
def ranks_that_chose_no_gpu_take_one_each(scratch, rank):
    os.environ["TPLOAD_STAND_IN_LOG"] = str(scratch / f"nccl.{rank}")
    assert gpu_of_load(scratch) == rank


@check
def ranks_that_only_touched_the_first_gpu_take_one_each(scratch, rank):
    torch.zeros(1, device="cuda")
    assert gpu_of_load(scratch) == rank


@check
def the_current_device_is_used_and_left_alone(scratch, rank):
    torch.cuda.set_device(7 - rank)
    assert gpu_of_load(scratch) == 7 - rank
    assert torch.cuda.current_device() == 7 - rank


@check
def sub_groups_keep_their_current_devices(scratch, rank):
    torch.cuda.set_device(rank)
    assert gpu_of_load(scratch, pair_of(rank)) == rank


@check
def a_named_device_beats_the_current_one(scratch, rank):
    assert gpu_of_load(scratch, device=f"cuda:{4 + rank}") == 4 + rank


def assert_from_pretrained_places(scratch, gpu_of, **keywords):
    keywords |= {"verify": True, "timeout": 60, "use_kernels": False}
    model = tpload.from_pretrained(scratch / "mixtral", **keywords)
    for name, wanted in torch.load(scratch / "mixtral.pt").items():
        held = model.get_parameter(name)
        assert held.get_device() == gpu_of(name), name
        assert_same_bits(held.detach().cpu(), wanted, name)
    return model.tpload_report


@check
def from_pretrained_stacks_experts_on_each_ranks_gpu(scratch, rank):
    keywords = {"device_map": f"cuda:{rank}", "exchange": "always"}
    assert assert_from_pretrained_places(scratch, lambda _: rank, **keywords)["transport"] == "nccl"


@check
def from_pretrained_spreads_one_process_over_two_gpus(scratch, rank):
    alone = [dist.new_group([each]) for each in range(4)][rank]
    device_map = {"model": rank, "lm_head": 4 + rank}
    assert_from_pretrained_places(
        scratch, lambda name: device_map[name.split(".")[0]], device_map=device_map, group=alone
    )


@check
def the_communicator_is_kept_until_disconnect(scratch, rank):
    tpload.disconnect()
    nccl_events_since_last_asked()
    gpu_of_load(scratch)
    gpu_of_load(scratch)
    assert nccl_events_since_last_asked() == ["init"]
    tpload.disconnect()
    assert nccl_events_since_last_asked() == ["abort"]  # Unlike a destroy, it waits for no peer.


@check
def auto_uses_nccl_for_a_small_model_only_if_it_is_up(scratch, rank):
    def transport():
        return tpload.load(scratch / "large", tp=1, dp=4).report["transport"]

    assert transport() == "none"
    gpu_of_load(scratch)
    assert transport() == "nccl"


@check
def all_connect_again_when_one_rank_disconnects(scratch, rank):
    nccl_events_since_last_asked()
    if rank == 2:
        tpload.disconnect()
    gpu_of_load(scratch)
    assert nccl_events_since_last_asked() == ["abort", "init"]


@check
def another_group_replaces_the_communicator(scratch, rank):
    gpu_of_load(scratch, pair_of(rank))
    gpu_of_load(scratch)
    assert nccl_events_since_last_asked() == ["abort", "init"] * 2


@check
def a_refused_load_keeps_the_communicator(scratch, rank):
    with pytest.raises(tpload.Error, match="absent"):
        tpload.load(scratch / "absent")
    gpu_of_load(scratch)
    assert nccl_events_since_last_asked() == []


@check
def a_load_that_fails_midway_aborts_the_communicator(scratch, rank):
    with pytest.raises(tpload.Error, match="too large for float16"):
        tpload.load(scratch / "overflowing", tp=1, dp=4, dtype=torch.float16, exchange="always")
    assert nccl_events_since_last_asked() == ["abort"]
    gpu_of_load(scratch)


@check
def each_tensor_is_torchs_own_and_is_freed_alone(scratch, rank):
    made = []

    def empty(*args, make=torch.empty, **kwargs):
        made.append(make(*args, **kwargs))
        return made[-1]

    before = torch.cuda.memory_allocated()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "empty", empty)
        tensors = dict(tpload.load(scratch / "large", tp=1, dp=4))
    assert {id(tensor) for tensor in tensors.values()} <= {id(tensor) for tensor in made}
    made.clear()
    assert torch.cuda.memory_allocated() - before == LARGE_BYTES
    del tensors["large.0"]
    assert torch.cuda.memory_allocated() - before == LARGE_BYTES * 3 // 4


@check
def no_large_block_is_taken_that_torch_would_not_cut_up(scratch, rank):
    def largest_block(settings):
        sizes = []

        def empty(shape, *, make=torch.empty, **kwargs):
            tensor = make(shape, **kwargs)
            sizes.append(tensor.nbytes)
            return tensor

        torch.cuda.empty_cache()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTORCH_CUDA_ALLOC_CONF", settings)
            patch.setattr(torch, "empty", empty)
            tpload.load(scratch / "large", tp=1, dp=4, staging="1MiB")
        return max(sizes)

    assert largest_block("") == LARGE_BYTES
    assert largest_block("max_split_size_mb:21") == LARGE_BYTES // 4


@check
def strided_tensors_are_filled_cast_and_verified(scratch, rank):
    targets = {name: torch.zeros(1024, 1024, dtype=torch.bfloat16).cuda().t() for name in LARGE}
    tpload.load_into(targets, scratch / "large", tp=1, dp=4, exchange="always", verify=True)
    for name, tensor in targets.items():
        assert_same_bits(tensor.cpu().contiguous(), LARGE[name].bfloat16(), name)


@check
def tensors_on_the_host_and_on_two_gpus_are_filled_and_verified(scratch, rank):
    devices = [f"cuda:{rank}", "cpu", f"cuda:{rank if rank == 0 else 4 + rank}", "cpu"]
    targets = {
        name: torch.zeros(1024, 1024, device=on) for name, on in zip(LARGE, devices, strict=True)
    }
    tpload.load_into(targets, scratch / "large", tp=1, dp=4, verify=True)
    assert_ranks_hold([{name: tensor.cpu() for name, tensor in targets.items()}], [LARGE])


@check
def a_meta_model_is_made_on_the_gpu_unless_it_cannot_fit(scratch, rank):
    model = torch.nn.Module()
    model.large = torch.nn.ParameterList(torch.empty(1024, 1024, device="meta") for _ in LARGE)
    with pytest.raises(tpload.RequestError, match="does not fit: stage 0 needs 16"):
        tpload.load_into(model, scratch / "large", reserve="1000GiB")
    tpload.load_into(model, scratch / "large")
    assert torch.cuda.current_device() == model.large[0].device.index
    assert_ranks_hold([{name: t.detach().cpu() for name, t in model.named_parameters()}], [LARGE])


@check
def a_rank_with_less_room_may_hold_less_of_a_meta_model(scratch, rank):
    model = torch.nn.Module()
    shapes = [(1024, 1024)] * (1 if rank == 0 else len(LARGE))
    model.large = torch.nn.ParameterList(torch.empty(shape, device="meta") for shape in shapes)
    tpload.disconnect()
    gc.collect()
    torch.cuda.empty_cache()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TPLOAD_STAND_IN_MEMORY", str(LARGE_BYTES * (3 if rank == 0 else 8) // 4))
        tpload.load_into(model, scratch / "large", staging="1MiB", exchange="never")
    assert_same_bits(model.large[0].detach().cpu(), LARGE["large.0"], "large.0")


@check
def gpu_tensors_are_verified_and_saved(scratch, rank):
    tpload.save(tpload.load(scratch / "llama", verify=True), scratch / "saved")
    weights = tpload.load(scratch / "saved", device="cpu")
    assert_ranks_hold([dict(weights)], [slices(MODEL.hf_tensors(), MODEL, 4)[rank]])


@check
def transfers_go_between_gpus_and_the_host(scratch, rank):
    torch.cuda.set_device(rank)
    tpload.disconnect()
    nccl_events_since_last_asked()
    transfer_and_compare(scratch / "llama", rank, f"cuda:{rank}")
    assert nccl_events_since_last_asked() == ["init"]


def main(scratch):
    write_hf(scratch / "llama", MODEL)
    write_safetensors(scratch / "large", LARGE)
    write_safetensors(scratch / "overflowing", LARGE | {"last": torch.full((9,), 70000.0)})
    torch.save(
        write_model(scratch / "mixtral", mixtral_config()).state_dict(), scratch / "mixtral.pt"
    )
    torch_cuda.install()
    CHECKS.run(scratch)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
