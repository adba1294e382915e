"""Four ranks of a gloo group, in host memory."""

import importlib
import resource
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import tpload
from support.bits import assert_ranks_hold, assert_same_bits
from support.checkpoints import write_hf, write_safetensors
from support.faults import wait_for
from support.models import Llama, random_tensors
from support.rank_checks import Checks
from support.reference import slices
from tpload import _group

RANKS = 4
MODEL = Llama()
OPTIONS = {"device": "cpu", "exchange": "always", "staging": "1MiB", "timeout": 60}
PLAIN = random_tensors({"odd": (13, 7), "even": (16, 8), "tiny": (2, 3)}, torch.float32)
check = CHECKS = Checks(RANKS)


def assert_loads(scratch, group=None):
    weights = tpload.load(scratch / "llama", group=group, **OPTIONS)
    expected = slices(MODEL.hf_tensors(), MODEL, dist.get_world_size(group))
    assert_ranks_hold([dict(weights)], [expected[dist.get_rank(group)]])
    return weights


@check
def loads_over_gloo_without_mpi(scratch, rank):
    assert assert_loads(scratch).report["transport"] == "gloo"
    assert "libmpi" not in Path("/proc/self/maps").read_text()


@check
def sub_groups_load_apart(scratch, rank):
    groups = [dist.new_group([0]), dist.new_group([1, 2, 3])]
    assert_loads(scratch, groups[min(rank, 1)])


@check
def long_letters_arrive(scratch, rank):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_group, "LETTER_PART_BYTES", 300)
        assert_loads(scratch)


@check
def placements_are_the_wanted_boxes(scratch, rank):
    from torch.distributed.tensor import DeviceMesh, Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard

    line, square = DeviceMesh("cpu", [3, 1, 0, 2]), DeviceMesh("cpu", [[0, 1], [2, 3]])
    for mesh, placements in [
        (line, [Shard(0)]),
        (line, [Shard(-1)]),
        (line, [_StridedShard(0, split_factor=2)]),
        (square, [Shard(0), Shard(1)]),
        (square, [Shard(0), Shard(0)]),
        (square, [Replicate(), Shard(1)]),
        (square, [_StridedShard(0, split_factor=2), Shard(0)]),
        (DeviceMesh("cpu", [1, 2]), [Shard(0)]),
    ]:

        def spread(whole, mesh=mesh, placements=placements):
            return distribute_tensor(whole, mesh, placements, src_data_rank=None)

        tensors = {name: spread(torch.zeros_like(whole).half()) for name, whole in PLAIN.items()}
        tpload.load_into(tensors, scratch / "plain", **OPTIONS)
        for name, whole in PLAIN.items():
            expected = spread(whole.half()).to_local()
            assert_same_bits(tensors[name].to_local(), expected, f"{name} as {placements}")


@check
def a_fully_sharded_meta_model_runs(scratch, rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = torch.nn.Linear(7, 13, bias=False, device="meta")
    fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)))
    tpload.load_into(model, scratch / "linear", **OPTIONS)
    assert torch.equal(model(torch.eye(7)), PLAIN["odd"].T)


@check
def one_ranks_wrong_argument_raises_on_all(scratch, rank):
    error = TypeError if rank == 2 else tpload.RequestError
    with pytest.raises(error, match="no option 'dtyp'" if rank == 2 else r"rank 2.*'dtyp'"):
        tpload.load(scratch / "llama", **OPTIONS | ({"dtyp": "fp16"} if rank == 2 else {}))
    assert_loads(scratch)


@check
def one_ranks_ctrl_c_raises_on_all(scratch, rank):
    def press(progress):
        if rank == 1 and progress.phase == "plan":
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt if rank == 1 else tpload.Error):
        tpload.load(scratch / "llama", on_progress=press, **OPTIONS)
    assert_loads(scratch)


@check
def a_failure_amid_the_exchange_leaves_the_group_usable(scratch, rank):
    with pytest.raises(tpload.Error, match="'large' holds a value too large"):
        tpload.load_into({"large": torch.zeros(1 << 21).half()}, scratch / "large", **OPTIONS)
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total == RANKS
    assert_loads(scratch)


@check
def a_rank_that_stays_away_is_named(scratch, rank):
    def load():
        with pytest.raises(tpload.Error, match="rank 3"):
            tpload.load(scratch / "llama", **OPTIONS | {"timeout": 1})

    if rank != 3:
        load()
    dist.barrier()
    if rank == 3:
        load()
    dist.barrier()
    assert_loads(scratch)


def load_while_stuck(scratch, rank, stuck, failing=None, **options):
    """One rank stays in its callback until all the others have left the call."""
    left = scratch / f"left-{stuck}-{failing}"
    left.mkdir(exist_ok=True)

    def on_progress(progress):
        if progress.phase == "plan" and rank == stuck:
            (left / "stuck").touch()
            wait_for(lambda: len(list(left.iterdir())) == RANKS, "the others' errors", 120)
        if progress.phase == "plan" and rank == failing:
            wait_for((left / "stuck").exists, "the stuck rank")
            raise tpload.Error("disk gone")

    with pytest.raises(tpload.Error) as raised:
        tpload.load(scratch / "llama", on_progress=on_progress, **OPTIONS | options)
    if rank != stuck:
        (left / str(rank)).touch()
    dist.barrier()
    assert_loads(scratch)
    return str(raised.value)


@check
def a_stuck_rank_is_named_and_raises_once_it_is_free(scratch, rank):
    assert "no answer from rank 2" in load_while_stuck(scratch, rank, stuck=2, timeout=3)


@check
def a_failure_does_not_await_a_stuck_rank_zero(scratch, rank):
    error = load_while_stuck(scratch, rank, stuck=0, failing=1)
    assert error.startswith("rank 1 ")
    assert "disk gone" in error


@check
def saved_shards_load_on_other_ranks(scratch, rank):
    tpload.save(assert_loads(scratch), scratch / "saved")
    pair = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]
    weights = tpload.load(scratch / "saved", group=pair, **OPTIONS)
    assert_ranks_hold([dict(weights)], [slices(MODEL.hf_tensors(), MODEL, 2)[rank % 2]])


@check
def calls_that_overlap_fail_on_all_ranks(scratch, rank):
    """The odd ranks begin with the other model, and only rank 1 has both calls under way."""
    first, second = (scratch / name for name in ["llama", "twin"][:: 1 if rank % 2 else -1])
    later = []

    def begin_the_second(progress):
        if rank == 1 and not later:
            later.append(thread.submit(tpload.load, second, **OPTIONS))
            turns, *_ = _group._GROUPS[dist.group.WORLD]
            wait_for(lambda: len(turns._overlaps) == 2, "the second call")

    with ThreadPoolExecutor(1) as thread:
        with pytest.raises(tpload.RequestError, match=r"rank 1.*two calls overlap"):
            tpload.load(first, on_progress=begin_the_second, **OPTIONS)
        with pytest.raises(tpload.RequestError, match=r"rank 1.*two calls overlap"):
            later[0].result() if later else tpload.load(second, **OPTIONS)
    assert_loads(scratch)


@check
def threads_load_at_once_on_groups_of_their_own(scratch, rank):
    groups = [dist.new_group(), dist.new_group()]
    with ThreadPoolExecutor(2) as threads:
        for load in [threads.submit(assert_loads, scratch, group) for group in groups]:
            load.result()


@check
def keys_do_not_pile_up(scratch, rank):
    assert_loads(scratch)
    if rank == 0:
        keys = dist.group.WORLD.get_group_store().list_keys()
        # Sub-groups share the store, each under a prefix.
        assert {key.rpartition("//")[2] for key in keys if "tpload" in key} == {"tpload/attempt"}


@check
def a_save_takes_weights_that_only_some_ranks_verified(scratch, rank):
    tpload.save(assert_loads(scratch), scratch / "digested")
    loads = [tpload.load(scratch / "digested", verify=on, **OPTIONS) for on in (False, True)]
    tpload.save(loads[rank % 2], scratch / "either")
    again = tpload.load(scratch / "either", verify=True, **OPTIONS)
    assert_ranks_hold([dict(again)], [slices(MODEL.hf_tensors(), MODEL, RANKS)[rank]])


@check
def weights_of_different_loads_are_not_saved_as_one(scratch, rank):
    weights = assert_loads(scratch)
    for other in [
        {"checkpoint": scratch / "twin"},
        {"checkpoint": scratch / "llama", "dtype": "fp32"},
    ]:
        others = tpload.load(**other, **OPTIONS)
        with pytest.raises(tpload.RequestError, match=r"rank 2 .* from different loads"):
            tpload.save(others if rank == 2 else weights, scratch / "mixed")
    assert not (scratch / "mixed").exists()


@check
def different_calls_are_named(scratch, rank):
    weights = assert_loads(scratch)
    for name, call in [
        ("save", lambda: tpload.save(weights, scratch / "unsaved")),
        ("load_into", lambda: tpload.load_into(dict(weights), scratch / "llama", **OPTIONS)),
    ]:
        with pytest.raises(tpload.RequestError, match=f"is in 'load', and rank 3 .* in '{name}'"):
            call() if rank == 3 else tpload.load(scratch / "llama", **OPTIONS)


@check
def a_file_size_limit_is_blamed_on_its_rank(scratch, rank):
    weights = tpload.load(scratch / "large", tp=1, dp=RANKS, **OPTIONS)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if rank == 1:  # The group's store is a file too, and stays smaller.
        resource.setrlimit(resource.RLIMIT_FSIZE, (7 << 20, limits[1]))
    try:
        with pytest.raises(tpload.Error, match=r"^rank 1 .*rank-1-part-0.*File too large"):
            tpload.save(weights, scratch / "limited")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def main(scratch):
    importlib.import_module("torch.distributed.fsdp")  # Once, before the fork.
    large = torch.ones(1 << 21)
    large[1 << 20] = 70000
    write_hf(scratch / "llama", MODEL)
    # Too like the first for the samples by which copies of a file are compared.
    twin = MODEL.hf_tensors()
    twin["lm_head.weight"][0, 0] += 1
    write_safetensors(scratch / "twin", twin, MODEL.hf_config())
    write_safetensors(scratch / "plain", PLAIN)
    write_safetensors(scratch / "linear", {"weight": PLAIN["odd"]})
    write_safetensors(scratch / "large", {"large": large})
    CHECKS.run(scratch)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
