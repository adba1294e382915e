"""Choosing a device."""

import pytest

from support.bits import assert_ranks_hold
from support.checkpoints import write_hf
from support.devices import Device, stand_in
from support.loading import try_load
from support.models import Llama
from support.reference import slices

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.parametrize("ranks", [1, 2])
def test_cuda_without_a_gpu_is_an_error(folder, ranks):
    write_hf(folder, Llama())
    try_load(folder, ranks=ranks, device=Device("cuda", "nccl", NO_GPU)).failed(2, "GPU")


def test_auto_without_a_gpu_uses_host_memory(load, folder):
    model = Llama()
    loaded = load(write_hf(folder, model), ranks=2, device=Device("auto", "mpi", NO_GPU))
    assert [rank["device"] for rank in loaded.report["ranks"]] == ["cpu", "cpu"]
    assert_ranks_hold(loaded.ranks, slices(model.hf_tensors(), model, 2))


def test_stand_in_auto_binds_each_rank_to_its_own_device(load, folder):
    device = Device("auto", "nccl", stand_in().environment)
    report = load(write_hf(folder, Llama()), ranks=3, device=device).report
    assert [rank["device"] for rank in report["ranks"]] == ["cuda:0", "cuda:1", "cuda:2"]


def test_stand_in_ranks_may_not_share_a_device(folder):
    write_hf(folder, Llama())
    try_load(folder, ranks=2, device=stand_in(CUDA_VISIBLE_DEVICES="0")).failed(2, "GPU")


def test_stand_in_out_of_memory_ends_every_rank(folder):
    write_hf(folder, Llama(head_dim=32))
    device = stand_in(TPLOAD_STAND_IN_MEMORY=4 * 2**20)
    try_load(folder, "--staging", "1MiB", ranks=2, device=device).failed(2, "does not fit")
    # A budget that promises too much gets as far as the allocation.
    options = ["--staging", "1MiB", "--max-memory", "0=1GiB"]
    try_load(folder, *options, ranks=2, device=device).failed(1, "memory")
