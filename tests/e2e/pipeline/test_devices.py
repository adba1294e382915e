"""Choosing a device."""

import json

import pytest

from support.bits import assert_ranks_hold
from support.checkpoints import write_hf
from support.command import run
from support.devices import Device, stand_in
from support.loading import try_load
from support.models import Llama
from support.reference import slices

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
LONE_MPI_RANK = {"OMPI_COMM_WORLD_RANK": 0, "OMPI_COMM_WORLD_SIZE": 1}
LONE_WORKER = {"TORCHELASTIC_RUN_ID": "none", "RANK": 0, "WORLD_SIZE": 1}


@pytest.mark.parametrize("ranks", [1, 2])
def test_cuda_without_a_gpu_is_an_error(folder, ranks):
    write_hf(folder, Llama())
    try_load(folder, ranks=ranks, device=Device("cuda", "nccl", NO_GPU)).failed(2, "GPU")


def test_cuda_without_a_gpu_is_an_error_for_work_on_the_host_too(folder, tmp_path):
    write_hf(folder, Llama())
    for command in [("verify", folder), ("reshard", folder, tmp_path / "out")]:
        run(*command, "--device", "cuda", rank_environment=lambda rank: NO_GPU).failed(2, "GPU")


def test_auto_without_a_gpu_uses_host_memory(load, folder):
    model = Llama()
    loaded = load(write_hf(folder, model), ranks=2, device=Device("auto", "mpi", NO_GPU))
    assert [rank["device"] for rank in loaded.report["ranks"]] == ["cpu", "cpu"]
    assert_ranks_hold(loaded.ranks, slices(model.hf_tensors(), model, 2))


def test_stand_in_auto_binds_each_rank_to_its_own_device(load, folder):
    device = Device("auto", "nccl", stand_in().environment)
    report = load(write_hf(folder, Llama()), ranks=3, device=device).report
    assert [rank["device"] for rank in report["ranks"]] == ["cuda:0", "cuda:1", "cuda:2"]


def load_seeing(folder, *cards, options=()):
    """Each rank has its own CUDA_VISIBLE_DEVICES."""
    return run(
        *("load", write_hf(folder, Llama()), *options),
        ranks=len(cards),
        rank_environment=lambda rank: stand_in(CUDA_VISIBLE_DEVICES=cards[rank]).environment,
    )


def test_stand_in_a_rank_uses_the_only_gpu_that_it_sees(folder, tmp_path):
    load_seeing(folder, "5", "2", options=["--report", tmp_path / "report.json"]).succeeded()
    report = json.loads((tmp_path / "report.json").read_text())
    assert [rank["device"] for rank in report["ranks"]] == ["cuda:0", "cuda:0"]


@pytest.mark.parametrize("cards", [("3", "4", "3"), ("0,1", "0,1", "0,1")], ids=str)
def test_stand_in_ranks_that_share_a_card_are_both_named(folder, cards):
    load_seeing(folder, *cards).failed(2, "rank 0 on", "and rank 2 on", "share the GPU")


def test_stand_in_a_rank_without_a_gpu_is_named(folder):
    load_seeing(folder, "0", "").failed(2, "none for rank 1", "CUDA_VISIBLE_DEVICES")


@pytest.mark.parametrize(
    ("launcher", "device"),
    [
        ({"OMPI_COMM_WORLD_LOCAL_RANK": 2} | LONE_MPI_RANK, "cuda:2"),
        (
            {"LOCAL_RANK": 3, "OMPI_COMM_WORLD_LOCAL_RANK": 2} | LONE_MPI_RANK | LONE_WORKER,
            "cuda:3",
        ),
        ({"LOCAL_RANK": 3, "CUDA_VISIBLE_DEVICES": 6} | LONE_WORKER, "cuda:0"),
    ],
    ids=["mpirun", "torchrun inside mpirun", "torchrun with one visible"],
)
def test_stand_in_the_innermost_launcher_numbers_the_gpu(load, folder, launcher, device):
    report = load(write_hf(folder, Llama()), device=stand_in(**launcher)).report
    assert report["ranks"][0]["device"] == device


def test_stand_in_out_of_memory_ends_every_rank(folder):
    write_hf(folder, Llama(head_dim=32))
    device = stand_in(TPLOAD_STAND_IN_MEMORY=4 * 2**20)
    try_load(folder, "--staging", "1MiB", ranks=2, device=device).failed(2, "does not fit")
    # A budget that promises too much gets as far as the allocation.
    options = ["--staging", "1MiB", "--max-memory", "0=1GiB"]
    try_load(folder, *options, ranks=2, device=device).failed(1, "memory")
